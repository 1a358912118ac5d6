//! `WITH RECURSIVE` in a view. The recursive part is planned once for each step, over the rows of
//! the step before. No row then rests on itself, so deletes and cycles need no care of their own.

use datafusion::logical_expr::{LogicalPlan, RecursiveQuery};
use noetl_core::{Error, Result};
use noetl_pb::{Column, Discard, Input, Stream, node::Op};

use crate::{
    Builder, Upstream, Upstreams,
    import::{self, Query},
    optimize::optimize,
    physical, plan_view, scalar,
};

/// The schema of the streams that a recursion makes.
pub(crate) const STEPS: &str = "(steps)";
/// Each step keeps its own copy of what it is joined with.
const MAX_STEPS: usize = 64;

/// A view's upstreams, each opened only once, and its recursions' own streams.
pub(crate) struct Steps<'a> {
    upstreams: &'a mut dyn Upstreams,
    opened: Vec<Opened>,
    /// Of two with one name, the later counts.
    own: Vec<(String, Stream)>,
}

struct Opened {
    name: (Option<String>, String),
    /// The relation's position of each of the stream's first columns.
    visible: Vec<u32>,
    stream: Stream,
}

impl<'a> Steps<'a> {
    pub(crate) fn new(upstreams: &'a mut dyn Upstreams) -> Self {
        Self { upstreams, opened: Vec::new(), own: Vec::new() }
    }

    pub(crate) fn build(&mut self, mut query: Query, builder: &mut Builder) -> Result<Stream> {
        for source in &mut query.sources {
            if let Some(recursion) = source.recursion.take() {
                let rows = self.recursion(&recursion, builder)?;
                source.name = self.add(rows);
            }
        }
        physical::build(query, self, builder)
    }

    /// Returns the stream's name.
    fn add(&mut self, stream: Stream) -> String {
        let name = format!("#{}", self.own.len());
        self.own.push((name.clone(), stream));
        name
    }

    /// One of the two parts, with the columns `c0`, `c1` and so on.
    fn part(&mut self, plan: &LogicalPlan, builder: &mut Builder) -> Result<Stream> {
        let mut query = import::query(plan, None)?;
        query.names = (0..query.names.len()).map(|at| format!("c{at}")).collect();
        optimize(&mut query);
        self.build(query, builder)
    }

    fn recursion(&mut self, query: &RecursiveQuery, builder: &mut Builder) -> Result<Stream> {
        let mut rows = self.part(&query.static_term, builder)?;
        let columns = rows.columns.clone();
        let list = Vec::from_iter(columns.iter().map(|column| column.name.as_str())).join(", ");
        let mut steps = Vec::new();
        // One step more than the limit shows whether anything new would follow.
        for depth in 0..=MAX_STEPS + 1 {
            if depth > 0 {
                self.own.push((query.name.clone(), rows));
                rows = self.part(&query.recursive_term, builder)?;
                rows = builder.conform(&rows, &columns)?;
            }
            let mut name = self.add(rows.clone());
            if query.is_distinct {
                rows = plan_view(
                    &format!("SELECT DISTINCT {list} FROM \"{STEPS}\".\"{name}\""),
                    self,
                    builder,
                )?;
                name = self.add(rows.clone());
            }
            steps.push(format!("SELECT {list}, {depth} AS depth FROM \"{STEPS}\".\"{name}\""));
        }
        let mut all = steps.join(" UNION ALL ");
        if query.is_distinct {
            all =
                format!("SELECT {list}, min(depth) AS depth FROM ({all}) AS steps GROUP BY {list}");
        }
        let all = plan_view(&all, self, builder)?;
        let name = self.add(all.clone());
        let check = format!(
            "SELECT depth FROM (SELECT max(depth) AS depth FROM \"{STEPS}\".\"{name}\" WHERE depth > {MAX_STEPS}) AS \
             deepest WHERE check_recursion(depth, {MAX_STEPS})"
        );
        let never = builder.strictly(|builder| plan_view(&check, self, builder))?;
        builder.add(
            Op::Discard(Discard {}),
            vec![Input::local(never.node)],
            Vec::new(),
            never.single,
        );
        Ok(builder.project(&all, &Vec::from_iter(0..columns.len() as u32)))
    }

    fn own(&self, name: &str) -> Result<&Stream> {
        let found = self.own.iter().rev().find(|own| own.0 == name);
        found.map(|own| &own.1).ok_or_else(|| Error::internal(format!("no step `{name}`")))
    }
}

impl Upstreams for Steps<'_> {
    fn resolve(&self, schema: Option<&str>, name: &str) -> Result<Upstream> {
        match schema {
            Some(STEPS) => Ok(Upstream::Rows(self.own(name)?.columns.clone())),
            _ => self.upstreams.resolve(schema, name),
        }
    }

    fn open(
        &mut self,
        schema: Option<&str>,
        name: &str,
        wanted: &[u32],
        builder: &mut Builder,
    ) -> Result<Stream> {
        if schema == Some(STEPS) {
            return Ok(picked(self.own(name)?, wanted.iter().copied(), builder));
        }
        let key = (schema.map(str::to_owned), name.to_owned());
        let known = self.opened.iter().position(|opened| opened.name == key);
        if known.is_none() {
            let Upstream::Rows(columns) = self.upstreams.resolve(schema, name)? else {
                return Err(Error::internal(format!("`{name}` is planned inline")));
            };
            let visible: Vec<u32> =
                (0..).zip(&columns).filter(|(_, c)| !c.hidden).map(|(at, _)| at).collect();
            let stream = self.upstreams.open(schema, name, &visible, builder)?;
            self.opened.push(Opened { name: key, visible, stream });
        }
        let Opened { visible, stream, .. } = &self.opened[known.unwrap_or(self.opened.len() - 1)];
        let places = wanted.iter().filter_map(|column| visible.binary_search(column).ok());
        Ok(picked(
            stream,
            places.chain(visible.len()..stream.columns.len()).map(|at| at as u32),
            builder,
        ))
    }
}

/// Every step picks the same columns of an upstream, so they share one node.
fn picked(stream: &Stream, places: impl Iterator<Item = u32>, builder: &mut Builder) -> Stream {
    let pick = |at: u32| {
        let column: &Column = &stream.columns[at as usize];
        (scalar::column(at, &column.r#type), column.clone())
    };
    let (exprs, columns) = places.map(pick).unzip();
    builder.compute(stream, exprs, columns)
}
