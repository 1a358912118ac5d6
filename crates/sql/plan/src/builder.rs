//! Collects plan nodes, gives them ids, and works out what is known of each node's output.

use noetl_core::{Error, Result};
use noetl_pb::{
    Column, Expr, Indices, Input, Layout, Materialize, Node, Project, Relation, Route, SortKey,
    Stage, Stream, TopN, node::Op,
};
use noetl_types::Type;

use crate::{bounds, scalar};

/// Asks for a Stage before the Materialize, so that a rebuilt input passes on only its difference.
#[derive(Clone, Debug, Default)]
pub struct Staging {
    /// Stored rows to take over, if their layout is the same.
    pub reuse: Option<Relation>,
}

pub struct Builder {
    next_id: u64,
    nodes: Vec<Node>,
    step: String,
    continue_on_error: bool,
    /// Where in `nodes` the current step starts. Steps are rebuilt apart, so they share no node.
    step_start: usize,
}

impl Builder {
    pub fn new(first_id: u64) -> Self {
        Self {
            next_id: first_id,
            nodes: Vec::new(),
            step: String::new(),
            continue_on_error: false,
            step_start: 0,
        }
    }

    /// Labels the nodes that are added from now on.
    pub fn set_step(&mut self, name: &str, continue_on_error: bool) {
        self.step = name.to_owned();
        self.continue_on_error = continue_on_error;
        self.step_start = self.nodes.len();
    }

    /// Adds nodes in which a failed expression fails the step, whatever its `on_error`.
    pub(crate) fn strictly<T>(&mut self, add: impl FnOnce(&mut Self) -> T) -> T {
        let lenient = std::mem::take(&mut self.continue_on_error);
        let added = add(self);
        self.continue_on_error = lenient;
        added
    }

    /// The nodes added since the last call, each after its inputs.
    pub fn take_nodes(&mut self) -> Vec<Node> {
        self.step_start = 0;
        std::mem::take(&mut self.nodes)
    }

    pub fn fresh_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    pub fn add(&mut self, op: Op, inputs: Vec<Input>, columns: Vec<Column>, single: bool) -> u64 {
        let id = self.fresh_id();
        self.add_as(id, op, inputs, columns, single);
        id
    }

    fn add_as(&mut self, id: u64, op: Op, inputs: Vec<Input>, columns: Vec<Column>, single: bool) {
        let (step, continue_on_error) = (self.step.clone(), self.continue_on_error);
        self.nodes.push(Node {
            id,
            step,
            inputs,
            columns,
            single,
            continue_on_error,
            locale: String::new(),
            op: Some(op),
        });
    }

    pub(crate) fn step_nodes(&self) -> &[Node] {
        &self.nodes[self.step_start..]
    }

    /// Gives `output` its node: a new one, or one of this step that already does the same work.
    pub(crate) fn share(&mut self, op: Op, inputs: Vec<Input>, output: Stream) -> Stream {
        let same = |node: &&Node| {
            node.inputs == inputs
                && node.single == output.single
                && node.op.as_ref() == Some(&op)
                && node.columns.len() == output.columns.len()
        };
        let node = match self.step_nodes().iter().find(same) {
            Some(node) => node.id,
            None => self.add(op, inputs, output.columns.clone(), output.single),
        };
        Stream { node, ..output }
    }

    /// Picks columns by position.
    pub fn project(&mut self, stream: &Stream, columns: &[u32]) -> Stream {
        let picked: Vec<_> = columns.iter().map(|&i| stream.columns[i as usize].clone()).collect();
        let exprs = columns.iter().zip(&picked).map(|(&i, c)| scalar::column(i, &c.r#type));
        self.compute_named(stream, exprs.collect(), picked)
    }

    /// Picks `columns` by name, and casts them to their types.
    pub fn conform(&mut self, stream: &Stream, columns: &[Column]) -> Result<Stream> {
        let pick = |wanted: &Column| {
            let Some(index) = stream.columns.iter().position(|c| c.name == wanted.name) else {
                let names = stream.columns.iter().filter(|c| !c.hidden).map(|c| c.name.as_str());
                let names = names.collect::<Vec<_>>().join(", ");
                let name = &wanted.name;
                return Err(Error::invalid(format!("no column `{name}` upstream, only {names}")));
            };
            let found = &stream.columns[index].r#type;
            let same = found.parse::<Type>()? == wanted.r#type.parse::<Type>()?;
            let column = scalar::column(index as u32, found);
            Ok(if same { column } else { scalar::cast(column, &wanted.r#type) })
        };
        let exprs = columns.iter().map(pick).collect::<Result<_>>()?;
        Ok(self.compute_named(stream, exprs, columns.to_vec()))
    }

    /// A Project whose node carries exactly these column names.
    pub(crate) fn compute_named(
        &mut self,
        stream: &Stream,
        exprs: Vec<Expr>,
        columns: Vec<Column>,
    ) -> Stream {
        if is_identity(stream, &exprs) && columns == stream.columns {
            return stream.clone();
        }
        let output = self.projected(stream, &exprs, columns);
        let (op, input) = (Op::Project(Project { exprs }), Input::local(stream.node));
        Stream { node: self.add(op, vec![input], output.columns.clone(), output.single), ..output }
    }

    /// A Project, unless it would only rename.
    pub(crate) fn compute(
        &mut self,
        stream: &Stream,
        exprs: Vec<Expr>,
        columns: Vec<Column>,
    ) -> Stream {
        if is_identity(stream, &exprs) {
            return Stream { columns, ..stream.clone() };
        }
        let output = self.projected(stream, &exprs, columns);
        self.share(Op::Project(Project { exprs }), vec![Input::local(stream.node)], output)
    }

    /// What is known of `stream` once `exprs` are computed from it.
    pub(crate) fn projected(
        &self,
        stream: &Stream,
        exprs: &[Expr],
        columns: Vec<Column>,
    ) -> Stream {
        let same = |column| exprs.iter().position(|expr| scalar::as_column(expr) == Some(column));
        // A time moved by a constant, as `window_end` is, tells rows apart just as well, unless
        // those in which it overflows go on as NULL.
        let shifted = |column| {
            let is_shift = |near: bounds::Near| near.column == column && near.least == near.most;
            let shift = exprs.iter().position(|expr| bounds::near(expr).is_some_and(is_shift));
            same(column).or(shift.filter(|_| !self.continue_on_error))
        };
        let moved = |old: &Option<Indices>, find: &dyn Fn(u32) -> Option<usize>| {
            let columns = old.as_ref()?.columns.iter().map(|&c| find(c).map(|index| index as u32));
            Some(Indices { columns: columns.collect::<Option<_>>()? })
        };
        Stream {
            node: stream.node,
            columns,
            key: moved(&stream.key, &shifted),
            single: stream.single,
            distribution: moved(&stream.distribution, &same),
            append_only: stream.append_only,
            bounds: bounds::projected(&stream.bounds, exprs),
        }
    }

    /// For each key, the row that is greatest by `order`.
    pub fn keep_last(&mut self, stream: &Stream, key: &[u32], order: &[u32]) -> Stream {
        if is_unique_on(stream, key) {
            return Stream { key: Some(indices(key)), ..stream.clone() };
        }
        let descending = |&column| SortKey { column, descending: true, nulls_first: false };
        let top = TopN {
            partition: key.to_vec(),
            order: order.iter().map(descending).collect(),
            limit: Some(1),
            append_only: stream.append_only,
            ..TopN::default()
        };
        let output = Stream { key: Some(indices(key)), ..placed(stream.columns.clone(), key) };
        self.share(Op::TopN(top), vec![route(stream, key)], output)
    }

    /// Stores the stream, by its key if it has one and as a multiset if not.
    pub fn materialize(&mut self, stream: &Stream, staged: Option<Staging>) -> (Stream, Relation) {
        let key = stored_key(stream);
        let distribution = match hashed_by(stream) {
            _ if stream.single => Vec::new(),
            Some(hashed) if hashed.iter().all(|column| key.contains(column)) => hashed.to_vec(),
            _ => key,
        };
        self.materialize_by(stream, distribution, staged)
    }

    /// The same, with rows spread over the vnodes by these columns of the key.
    pub fn materialize_by(
        &mut self,
        stream: &Stream,
        distribution: Vec<u32>,
        staged: Option<Staging>,
    ) -> (Stream, Relation) {
        let (columns, key) = (stream.columns.clone(), stored_key(stream));
        let mut input = route(stream, &distribution);
        let mut output =
            Stream { key: stream.key.clone(), ..placed(columns.clone(), &distribution) };
        let multiset = stream.key.is_none();
        let layout = Some(Layout { columns: columns.clone(), key, multiset, distribution });

        let reused = staged.as_ref().and_then(|staging| staging.reuse.as_ref());
        output.node = match reused.filter(|relation| relation.layout == layout) {
            Some(relation) => relation.node,
            None => self.fresh_id(),
        };
        if staged.is_some() {
            let stage = Op::Stage(Stage { layout: layout.clone(), target_node: output.node });
            input = Input::local(self.add(stage, vec![input], columns.clone(), output.single));
        } else {
            output.append_only = stream.append_only;
            output.bounds = stream.bounds.clone();
        }
        let op = Op::Materialize(Materialize { layout: layout.clone() });
        self.add_as(output.node, op, vec![input], columns, output.single);
        let relation = Relation { node: output.node, layout, ..Relation::default() };
        (output, relation)
    }
}

fn stored_key(stream: &Stream) -> Vec<u32> {
    let all = || (0..stream.columns.len() as u32).collect();
    stream.key.as_ref().map_or_else(all, |key| key.columns.clone())
}

pub(crate) fn indices(columns: &[u32]) -> Indices {
    Indices { columns: columns.to_vec() }
}

pub(crate) fn hashed_by(stream: &Stream) -> Option<&[u32]> {
    let columns = &stream.distribution.as_ref()?.columns;
    (!stream.single && !columns.is_empty()).then_some(columns)
}

/// The columns to hash a stream by, for a node that only needs equal rows to meet.
pub(crate) fn spread_by(stream: &Stream) -> Vec<u32> {
    match hashed_by(stream) {
        _ if stream.single => Vec::new(),
        Some(hashed) => hashed.to_vec(),
        None => stored_key(stream),
    }
}

pub(crate) fn is_unique_on(stream: &Stream, columns: &[u32]) -> bool {
    stream.key.as_ref().is_some_and(|key| key.columns.iter().all(|c| columns.contains(c)))
}

/// The edge to a node that is hashed by `columns`, or is single if there are none.
pub fn route(stream: &Stream, columns: &[u32]) -> Input {
    match columns {
        [] if stream.single => Input::local(stream.node),
        [] => Input::new(stream.node, Route::Gather),
        _ if hashed_by(stream) == Some(columns) => Input::local(stream.node),
        _ => Input::hashed(stream.node, columns.to_vec()),
    }
}

/// A stream that is hashed by `distribution`, or is single if that is empty.
pub(crate) fn placed(columns: Vec<Column>, distribution: &[u32]) -> Stream {
    Stream {
        columns,
        single: distribution.is_empty(),
        distribution: (!distribution.is_empty()).then(|| indices(distribution)),
        ..Stream::default()
    }
}

fn is_identity(stream: &Stream, exprs: &[Expr]) -> bool {
    exprs.iter().map(scalar::as_column).eq((0..stream.columns.len() as u32).map(Some))
}
