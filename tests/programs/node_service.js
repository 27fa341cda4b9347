// `MODE SECONDS` keeps a buffer or some objects every 5 ms.
const seen = [];
function remember() {
  seen.push(Buffer.alloc(65536, 1));
}
function keepObjects() {
  seen.push(Array.from({ length: 1000 }, (_, id) => ({ id, path: `/item/${id}` })));
}
function keepSmallBuffers() {
  for (let count = 0; count < 4; count++) seen.push(Buffer.alloc(8192, 1));
}
const work = { buffers: remember, small: keepSmallBuffers, objects: keepObjects }[process.argv[2]];
const timer = setInterval(() => work(), 5);
setTimeout(() => clearInterval(timer), Number(process.argv[3]) * 1000);
console.log("ready");
