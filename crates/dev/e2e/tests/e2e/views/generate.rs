//! Random queries and writes over three small tables. Values come from small domains, so that
//! ties, duplicates, NULLs and emptied groups are common. Every query has one right answer.

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Int,
    Money,
    Text,
    Time,
}

use Kind::{Int, Money, Text, Time};

type Scope = Vec<(String, Kind)>;

const KINDS: [Kind; 6] = [Int, Int, Int, Money, Text, Time];
const IDS: u32 = 12;

pub(super) const SCHEMA: [&str; 3] = [
    "CREATE TABLE shops (id int PRIMARY KEY, zone int, name text, rent numeric(8,2))",
    "CREATE TABLE sales (id int PRIMARY KEY, shop int, units bigint, sold timestamp, name text)",
    "CREATE TABLE notes (id int, stars smallint, word text)",
];

const TABLES: [(&str, &[(&str, Kind)]); 3] = [
    ("shops", &[("id", Int), ("zone", Int), ("name", Text), ("rent", Money)]),
    ("sales", &[("id", Int), ("shop", Int), ("units", Int), ("sold", Time), ("name", Text)]),
    ("notes", &[("id", Int), ("stars", Int), ("word", Text)]),
];

pub(super) struct Generator {
    rng: StdRng,
    aliases: usize,
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn select_list(values: impl IntoIterator<Item = String>) -> String {
    list(values.into_iter().enumerate().map(|(at, value)| format!("{value} AS c{at}")))
}

fn outputs(alias: &str, kinds: &[Kind]) -> Scope {
    kinds.iter().enumerate().map(|(at, &kind)| (format!("{alias}.c{at}"), kind)).collect()
}

impl Generator {
    pub(super) fn new(seed: u64) -> Self {
        Self { rng: StdRng::seed_from_u64(seed), aliases: 0 }
    }

    fn below(&mut self, limit: u32) -> u32 {
        self.rng.random_range(0..limit)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.rng).unwrap().clone()
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("t{}", self.aliases)
    }

    fn kinds(&mut self) -> Vec<Kind> {
        (0..=self.below(3)).map(|_| self.pick(&KINDS)).collect()
    }

    fn constant(&mut self, kind: Kind) -> String {
        match kind {
            Int => self.below(6).to_string(),
            Money => self.pick(&["0.25", "1.50", "3.00", "12.75"]).to_owned(),
            Text => self.pick(&["'a'", "'b'", "'Ab'", "''", "'é'"]).to_owned() + "::text",
            Time => {
                format!("TIMESTAMP '2025-01-0{} {}:30:00'", 1 + self.below(2), 9 + self.below(3))
            }
        }
    }

    fn stored(&mut self, kind: Kind) -> String {
        if self.below(6) == 0 { "NULL".to_owned() } else { self.constant(kind) }
    }

    /// One round of statements. Both engines take each without an error.
    pub(super) fn writes(&mut self) -> Vec<String> {
        let mut statements = Vec::new();
        for (table, columns) in TABLES {
            let modulus = if self.below(12) == 0 { 1 } else { 2 + self.below(4) };
            let remainder = self.below(modulus);
            statements.push(format!("DELETE FROM {table} WHERE id % {modulus} = {remainder}"));
            let mut rows = Vec::new();
            for id in (remainder..IDS).step_by(modulus as usize) {
                let values = list(columns[1..].iter().map(|column| self.stored(column.1)));
                let copies =
                    self.pick(if table == "notes" { &[0, 0, 1, 2] } else { &[0, 1, 1, 1] });
                rows.extend(vec![format!("({id}, {values})"); copies]);
            }
            if !rows.is_empty() && self.below(5) > 0 {
                statements.push(format!("INSERT INTO {table} VALUES {}", list(rows)));
            }
            let (column, kind) = self.pick(&columns[1..]);
            let (value, remainder) = (self.stored(kind), self.below(4));
            statements
                .push(format!("UPDATE {table} SET {column} = {value} WHERE id % 4 = {remainder}"));
        }
        statements
    }

    pub(super) fn view(&mut self) -> String {
        self.aliases = 0;
        let (kinds, depth) = (self.kinds(), self.pick(&[1, 1, 2, 2, 3]));
        self.query(&kinds, &Scope::new(), depth)
    }

    fn column(&mut self, kind: Kind, scope: &Scope) -> Option<String> {
        let fitting: Vec<_> = scope.iter().filter(|column| column.1 == kind).collect();
        fitting.choose(&mut self.rng).map(|column| column.0.clone())
    }

    fn plain(&mut self, kind: Kind, scope: &Scope) -> String {
        self.column(kind, scope).unwrap_or_else(|| self.constant(kind))
    }

    fn value(&mut self, kind: Kind, scope: &Scope, depth: u32) -> String {
        let (a, b) = (self.plain(kind, scope), self.plain(kind, scope));
        match (self.below(14), kind) {
            (0, _) => format!("coalesce({a}, {})", self.constant(kind)),
            (1, _) => {
                format!("CASE WHEN {} THEN {a} ELSE {b} END", self.predicate(scope, scope, depth))
            }
            (2, Int | Money) => format!("({a} {} {b})", self.pick(&["+", "-"])),
            (2, Text) => format!("({a} || {b})"),
            (2, Time) => format!("({a} + INTERVAL '1 hour')"),
            (3, Int) => format!("({a} % 2)"),
            (4, _) if depth > 0 => self.scalar_subquery(kind, scope, depth - 1),
            _ => a,
        }
    }

    fn scalar_subquery(&mut self, kind: Kind, outer: &Scope, depth: u32) -> String {
        match (self.below(5), kind) {
            (0, _) => {
                let (rows, alias) = (self.query(&[kind], outer, depth), self.alias());
                format!("(SELECT {alias}.c0 FROM ({rows}) {alias} ORDER BY 1 LIMIT 1)")
            }
            (1, Int | Text) => {
                let (key, alias) = (self.plain(Int, outer), self.alias());
                let column = if kind == Int { "zone" } else { "name" };
                let one = self.pick(&["", " + 0"]);
                format!(
                    "(SELECT {alias}.{column} FROM shops {alias} WHERE {alias}.id{one} = {key})"
                )
            }
            _ => {
                let (rows, scope) = self.filtered(outer, depth);
                format!("(SELECT {} FROM {rows})", self.aggregate(kind, &scope))
            }
        }
    }

    /// A condition on a column of `own`, which may compare it with one of `other`.
    fn predicate(&mut self, own: &Scope, other: &Scope, depth: u32) -> String {
        let (a, kind) = self.pick(own);
        let b = self.plain(kind, other);
        let operator = self.pick(&["=", "<>", "<", "<=", ">", ">="]);
        let not = self.pick(&["", "NOT "]);
        match self.below(if depth > 0 { 18 } else { 10 }) {
            0..=2 if a != b => format!("{a} = {b}"),
            0..=3 => format!("{a} {operator} {}", self.constant(kind)),
            4 | 5 => format!("{a} {operator} {b}"),
            6 => format!("{a} IS {not}NULL"),
            7 => format!("{a} IS {not}DISTINCT FROM {b}"),
            8 | 9 => {
                let (x, y) = (self.predicate(own, other, depth), self.predicate(own, other, 0));
                format!("{not}({x} {} {y})", self.pick(&["AND", "OR"]))
            }
            10 | 11 => format!("{not}EXISTS ({})", self.query(&[Int], own, depth - 1)),
            12 | 13 => format!("{a} {not}IN ({})", self.query(&[kind], own, depth - 1)),
            14 => {
                let quantifier = self.pick(&["ANY", "ALL"]);
                let (rows, alias) = (self.query(&[kind], own, depth - 1), self.alias());
                format!("{a} {operator} {quantifier} (SELECT * FROM ({rows}) {alias})")
            }
            15 => {
                let second = self.plain(Int, own);
                format!("({a}, {second}) {not}IN ({})", self.query(&[kind, Int], own, depth - 1))
            }
            _ => format!("{a} {operator} {}", self.scalar_subquery(kind, own, depth - 1)),
        }
    }

    fn aggregate(&mut self, kind: Kind, scope: &Scope) -> String {
        let value = self.plain(kind, scope);
        let distinct = self.pick(&["", "", "DISTINCT "]);
        let filter = match self.below(5) {
            0 => format!(" FILTER (WHERE {})", self.predicate(scope, scope, 0)),
            _ => String::new(),
        };
        match (self.below(6), kind) {
            (0, Int) => format!("count(*){filter}"),
            (1, Int) => format!("count({distinct}{}){filter}", self.pick(scope).0),
            (2 | 3, Int | Money) => format!("sum({distinct}{value}){filter}"),
            (0, Money) => format!("round(avg({distinct}{}){filter}, 2)", self.plain(Int, scope)),
            (0 | 1, Text) => format!("string_agg({distinct}{value}, '/' ORDER BY {value}){filter}"),
            _ => format!("{}({value}){filter}", self.pick(&["min", "max"])),
        }
    }

    fn order(&mut self, columns: impl IntoIterator<Item = String>) -> String {
        let ways = ["", "", " DESC", " NULLS FIRST", " DESC NULLS LAST"];
        list(columns.into_iter().map(|column| column + self.pick(&ways)))
    }

    fn window(&mut self, kind: Kind, scope: &Scope) -> String {
        let partition = match self.below(3) {
            0 => String::new(),
            _ => format!("PARTITION BY {} ", self.pick(scope).0),
        };
        let (first, value) = (self.pick(scope), self.plain(kind, scope));
        let some = self.order([first.0.clone()]);
        // Rows that tie on every column cannot be told apart, so any order of them is the same.
        let total = list(scope.iter().map(|column| column.0.clone()));
        let start = self.pick(&["UNBOUNDED PRECEDING", "2 PRECEDING", "CURRENT ROW"]);
        let end = self.pick(&["CURRENT ROW", "1 FOLLOWING", "UNBOUNDED FOLLOWING"]);
        let folds: &[_] =
            if matches!(kind, Int | Money) { &["sum", "min", "max"] } else { &["min", "max"] };
        let fold = format!("{}({value})", self.pick(folds));
        let (call, order) = match (self.below(9), kind) {
            (0, Int) => ("row_number()".to_owned(), format!("{some}, {total}")),
            (1 | 2, Int) => (self.pick(&["rank()", "dense_rank()", "count(*)"]).to_owned(), some),
            (3, _) => {
                (format!("{}({value}, {})", self.pick(&["lag", "lead"]), self.below(3)), total)
            }
            (4, _) => {
                let call = format!("{}({value})", self.pick(&["first_value", "last_value"]));
                (call, format!("{total} ROWS BETWEEN {start} AND {end}"))
            }
            (5, _) => return format!("{fold} OVER ({partition})"),
            (6, _) if first.1 == Int => (fold, format!("{some} RANGE BETWEEN {start} AND {end}")),
            (7, _) => (fold, format!("{some} GROUPS BETWEEN {start} AND {end}")),
            _ => (fold, format!("{total} ROWS BETWEEN {start} AND {end}")),
        };
        format!("{call} OVER ({partition}ORDER BY {order})")
    }

    fn table(&mut self, outer: &Scope, depth: u32) -> (String, Scope) {
        let alias = self.alias();
        if depth > 0 && self.below(2) == 0 {
            let kinds = [vec![Int], self.kinds()].concat();
            let rows = self.query(&kinds, outer, depth - 1);
            return (format!("({rows}) {alias}"), outputs(&alias, &kinds));
        }
        let (table, columns) = self.pick(&TABLES);
        let scope = columns.iter().map(|&(name, kind)| (format!("{alias}.{name}"), kind));
        (format!("{table} {alias}"), scope.collect())
    }

    fn tables(&mut self, outer: &Scope, depth: u32) -> (String, Scope) {
        let (mut sql, mut scope) = self.table(outer, depth);
        for _ in 0..if depth > 0 { self.pick(&[0, 0, 1, 1, 2]) } else { self.pick(&[0, 0, 0, 1]) } {
            let (joined, added) = match self.below(10) {
                0 => {
                    let (alias, items) =
                        (self.alias(), list((0..2).map(|_| self.plain(Int, &scope))));
                    (
                        format!("CROSS JOIN unnest(ARRAY[{items}]) {alias}(c0)"),
                        outputs(&alias, &[Int]),
                    )
                }
                1 if depth > 0 => {
                    let (alias, kinds) = (self.alias(), self.kinds());
                    let (kind, rows) =
                        (self.pick(&["", "LEFT "]), self.query(&kinds, &scope, depth - 1));
                    (
                        format!("{kind}JOIN LATERAL ({rows}) {alias} ON true"),
                        outputs(&alias, &kinds),
                    )
                }
                _ => self.join(&scope, outer, depth.saturating_sub(1)),
            };
            sql = format!("{sql} {joined}");
            scope.extend(added);
        }
        (sql, scope)
    }

    fn join(&mut self, left: &Scope, outer: &Scope, depth: u32) -> (String, Scope) {
        let (table, right) = self.table(outer, depth);
        let kind =
            self.pick(&["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]);
        let key = format!("{} = {}", self.plain(Int, left), self.plain(Int, &right));
        let is_full = kind == "FULL JOIN";
        let (own, other) = self.pick(&[(left, &right), (&right, left)]);
        let extra = self.predicate(own, other, if is_full { 0 } else { depth });
        let on = match self.below(6) {
            0 if !is_full => extra,
            1 | 2 => format!("{key} AND {extra}"),
            _ => key,
        };
        (format!("{kind} {table} ON {on}"), right)
    }

    /// What follows FROM, with a WHERE that often refers to the enclosing query.
    fn filtered(&mut self, outer: &Scope, depth: u32) -> (String, Scope) {
        let (sql, scope) = self.tables(outer, depth);
        let mut terms = Vec::new();
        if !outer.is_empty() && self.below(4) > 0 {
            terms.push(self.predicate(&scope, outer, 0));
        }
        if self.below(3) == 0 {
            terms.push(self.predicate(&scope, &scope, depth));
        }
        let terms = terms.join(" AND ");
        (if terms.is_empty() { sql } else { format!("{sql} WHERE {terms}") }, scope)
    }

    /// A query whose columns are `c0`, `c1` and so on, of the given kinds.
    fn query(&mut self, kinds: &[Kind], outer: &Scope, depth: u32) -> String {
        let shape = self.below(16);
        if shape < 2 && depth > 0 {
            let [a, b] = [(); 2].map(|()| self.query(kinds, outer, depth - 1));
            let operator = self.pick(&["UNION", "INTERSECT", "EXCEPT"]);
            return format!("({a}) {operator}{} ({b})", self.pick(&["", " ALL"]));
        }
        let (rows, scope) = self.filtered(outer, depth);
        if (2..6).contains(&shape) {
            return self.grouped(kinds, &rows, &scope);
        }
        let visible = if self.below(4) == 0 { [&scope[..], outer].concat() } else { scope.clone() };
        let mut values: Vec<_> =
            kinds.iter().map(|&kind| self.value(kind, &visible, depth)).collect();
        let total = list(scope.iter().map(|column| column.0.clone()));
        let (column, alias) = (self.pick(&scope).0, self.alias());
        if matches!(shape, 6 | 7) {
            values[0] = self.window(kinds[0], &scope);
        }
        let items = select_list(values);
        match shape {
            8 => format!("SELECT DISTINCT {items} FROM {rows}"),
            9 => format!(
                "SELECT DISTINCT ON ({column}) {items} FROM {rows} ORDER BY {column}, {total}"
            ),
            10 => {
                let order = self.order((1..=kinds.len()).map(|position| position.to_string()));
                let (limit, offset) = (1 + self.below(4), self.below(3));
                format!("SELECT {items} FROM {rows} ORDER BY {order} LIMIT {limit} OFFSET {offset}")
            }
            11 => {
                let (sorted, test) =
                    (self.pick(&scope).0, self.pick(&["= 1", "<= 2", "< 4", "= 2"]));
                let rank = match self.below(2) {
                    0 => format!("rank() OVER (PARTITION BY {column} ORDER BY {sorted} DESC)"),
                    _ => format!("row_number() OVER (PARTITION BY {column} ORDER BY {total})"),
                };
                let kept = list(outputs(&alias, kinds).into_iter().map(|column| column.0));
                format!(
                    "SELECT {kept} FROM (SELECT {items}, {rank} AS r FROM {rows}) {alias} WHERE r {test}"
                )
            }
            _ => format!("SELECT {items} FROM {rows}"),
        }
    }

    fn grouped(&mut self, kinds: &[Kind], rows: &str, scope: &Scope) -> String {
        let mut keys: Scope = (0..self.below(3)).map(|_| self.pick(scope)).collect();
        keys.dedup();
        let item = |&kind: &Kind| match self.column(kind, &keys) {
            Some(key) if self.below(2) == 0 => key,
            _ => self.aggregate(kind, scope),
        };
        let items = select_list(kinds.iter().map(item));
        let columns = list(keys.iter().map(|key| key.0.clone()));
        let group = match self.below(6) {
            _ if keys.is_empty() => String::new(),
            0 => format!(" GROUP BY {}({columns})", self.pick(&["ROLLUP", "CUBE"])),
            _ => format!(" GROUP BY {columns}"),
        };
        let having = match self.below(4) {
            0 => format!(" HAVING {} > {}", self.aggregate(Int, scope), self.below(3)),
            _ => String::new(),
        };
        format!("SELECT {items} FROM {rows}{group}{having}")
    }
}
