// A webhook's endpoint: node webhook_receiver.js LIBRARY PORT. It verifies each request by the specification's own
// library, answers as rules.json says, and adds a line to the file "requests". destinations.py explains the rules.
/* eslint-env node */
const fs = require("fs");
const http = require("http");

const [library, port] = process.argv.slice(2);
const { Webhook } = require(library);
let latest = "";

function isSignedWith(secret, body, headers) {
  try {
    new Webhook(secret).verify(body, headers);
    return true;
  } catch (error) {
    return false;
  }
}

function answer(request, body, response) {
  if (request.url === "/latest") return response.end(latest);
  const rules = JSON.parse(fs.readFileSync("rules.json"));
  latest = body;
  if (!rules.secret) return response.end();
  let status = 204;
  if (!isSignedWith(rules.secret, body, request.headers)) status = 401;
  else if (body.length > rules.max_size) status = 413;
  else if ("status" in rules && body.includes(rules.when || "")) status = rules.status;
  const entry = { path: request.url, headers: request.headers, body: String(body), status, at: Date.now() / 1000 };
  fs.appendFileSync("requests", `\n${JSON.stringify(entry)}`);
  if (status) response.writeHead(status, rules.headers).end(rules.text);
}

const server = http.createServer((request, response) => {
  const pieces = [];
  request.on("data", (piece) => pieces.push(piece));
  request.on("end", () => answer(request, Buffer.concat(pieces), response));
});
server.listen(port, "127.0.0.1");
