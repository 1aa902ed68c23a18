// Greets its arguments.
console.log(`Hello, ${process.argv.slice(2).join(" ") || "world"}`);
