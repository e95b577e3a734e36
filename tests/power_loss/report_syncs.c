/* Preloaded into a process: each fsync and fdatasync waits until recorder.py has looked at the disk.
 *
 * The looking is done in another process, since closing any descriptor of the ledger in this one would
 * drop SQLite's locks.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static void report(int descriptor) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("SYNC_RECORDER"));
    char line[64], answer;
    int length = snprintf(line, sizeof line, "/proc/%d/fd/%d\n", getpid(), descriptor);

    int recorder = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (TEMP_FAILURE_RETRY(connect(recorder, (struct sockaddr *)&address, sizeof address)) != 0
        || TEMP_FAILURE_RETRY(write(recorder, line, length)) != length
        || TEMP_FAILURE_RETRY(read(recorder, &answer, 1)) != 1) {
        fputs("A sync was not recorded.\n", stderr);
        abort(); /* an error code would be retried, and leave a gap in the recording */
    }
    close(recorder);
}

int fsync(int descriptor) {
    report(descriptor);
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    report(descriptor);
    return syscall(SYS_fdatasync, descriptor);
}
