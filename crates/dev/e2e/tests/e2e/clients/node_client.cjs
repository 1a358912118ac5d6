// Writes a row, rolls its deletion back, and prints what is left. It takes a URL.
const { Client } = require("pg");

async function main() {
  const client = new Client(process.argv[2]);
  await client.connect();
  await client.query("CREATE TABLE docs (id int PRIMARY KEY, doc jsonb)");
  await client.query("INSERT INTO docs VALUES ($1, $2)", [1, { a: [1] }]);
  for (const statement of ["BEGIN", "DELETE FROM docs", "ROLLBACK"]) await client.query(statement);
  const { rows } = await client.query("SELECT * FROM docs WHERE id = ANY($1)", [[1, 2]]);
  console.log(JSON.stringify(rows));
  await client.end();
}

main();
