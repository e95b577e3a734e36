"""Real proxies and a real web server, on loopback or on a host of an `Internet`."""

import subprocess
from pathlib import Path

import pytest
import trustme

from tests.harness import until
from tests.namespaces.internet import GET_TOOLS, tool
from tests.net.support import free_port

USER, PASSWORD = "zoe", "s3cret-Sesame"
PASS_WEBSOCKET = """
    proxy_http_version 1.1;
    proxy_set_header Upgrade $http_upgrade;
    proxy_set_header Connection upgrade;
"""


class Servers:
    """Starts them, and ends them. `authority_file` is what a client must trust."""

    def __init__(self, folder):
        self._folder = folder
        self._processes = []
        self._authority = trustme.CA()
        self.authority_file = folder / "authority.pem"
        self._authority.cert_pem.write_to_path(self.authority_file)

    def certificate(self, *names):
        """One file, with the key."""
        file = self._folder / f"{names[0]}.pem"
        self._authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(file)
        return file

    def http_proxy(self, *lines, host=None):
        port = free_port()
        settings = self._folder / f"tinyproxy-{port}.conf"
        settings.write_text("\n".join([f"Listen {_ip(host)}", f"Port {port}", "Timeout 600", *lines, ""]))
        return self._start(host, port, "tinyproxy", "-d", "-c", settings)

    def socks_proxy(self, *arguments, host=None):
        port = free_port()
        return self._start(host, port, "microsocks", "-i", _ip(host), "-p", port, *arguments)

    def nginx(self, body, certificate=None, host=None, port=None):
        port = port or free_port()
        folder = self._folder / f"nginx-{port}"
        folder.mkdir()
        tls = f"ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate}" if certificate else ""
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; error_log stderr; pid {folder}/pid; events {{}}\n"
            f"http {{ access_log off; {''.join(f'{kind}_temp_path {folder}/{kind};' for kind in kinds)}\n"
            f"server {{ listen {_ip(host)}:{port} {tls}; {body} }} }}"
        )
        return self._start(host, port, "nginx", "-p", folder, "-c", folder / "nginx.conf")

    def _start(self, host, port, program, *arguments):
        """Returns the `host:port` at which it listens."""
        if not tool(program):
            pytest.skip(f"needs `{program}`; {GET_TOOLS}")
        command = [*(host.prefix if host else ()), tool(program), *map(str, arguments)]
        log = self._folder / f"{program}-{port}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._processes.append(process)

        def listens():
            assert process.poll() is None, log.read_text()
            return f":{port:04X} 00000000:0000 0A" in Path(f"/proc/{process.pid}/net/tcp").read_text()

        until(listens, f"{program} to listen")
        return f"{_ip(host)}:{port}"

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()


def _ip(host):
    return host.address if host else "127.0.0.1"
