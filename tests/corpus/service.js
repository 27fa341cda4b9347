// A healthy Node server on the given port, which answers each message with its words as JSON.
const server = require("node:net").createServer((socket) => {
  socket.on("data", (message) => socket.write(JSON.stringify(message.toString().split(" "))));
  socket.on("error", () => socket.destroy());
});
server.listen(Number(process.argv[2]), "127.0.0.1");
process.on("SIGTERM", () => server.close());
