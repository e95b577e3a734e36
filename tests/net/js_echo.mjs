// A js-libp2p host on loopback that echoes every stream. Given an address, it dials that first.
Promise.withResolvers ??= () => { // Node 20 lacks it
  const parts = {}
  parts.promise = new Promise((resolve, reject) => Object.assign(parts, { resolve, reject }))
  return parts
}
globalThis.WebSocket ??= (await import('ws')).WebSocket // and this
const { createLibp2p } = await import('libp2p')
const { tcp } = await import('@libp2p/tcp')
const { webSockets } = await import('@libp2p/websockets')
const { noise } = await import('@chainsafe/libp2p-noise')
const { yamux } = await import('@chainsafe/libp2p-yamux')
const { multiaddr } = await import('@multiformats/multiaddr')

const ECHO = '/echo/1'

async function echo (stream) {
  for await (const data of stream) {
    if (!stream.send(data)) await stream.onDrain()
  }
}

const host = await createLibp2p({
  addresses: { listen: [`/ip4/127.0.0.1/tcp/0${process.env.WEB}`] },
  transports: [tcp(), webSockets()],
  connectionEncrypters: [noise()],
  streamMuxers: [yamux()]
})
await host.handle(ECHO, echo)
console.log(host.getMultiaddrs()[0].toString())
if (process.env.DIAL) await echo(await host.dialProtocol(multiaddr(process.env.DIAL), ECHO))
