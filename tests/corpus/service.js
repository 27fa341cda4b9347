// `PORT [keep]`: a Node server that answers each message with its words as JSON. With `keep` it grows.
const kept = [];
function keepBuffer(message) {
  kept.push(Buffer.alloc(8192, message));
}
const server = require("node:net").createServer((socket) => {
  socket.on("data", (message) => socket.write(JSON.stringify(message.toString().split(" "))));
  if (process.argv[3] === "keep") socket.on("data", keepBuffer);
  socket.on("error", () => socket.destroy());
});
server.listen(Number(process.argv[2]), "127.0.0.1");
process.on("SIGTERM", () => server.close());
