//! The relational algebra that plans are rewritten in.
//!
//! A column has an id, and exactly one operator defines it. There is no projection: operators only
//! add columns, and those that nothing uses are dropped at the end. So moving an operator never
//! renames anything.

use std::collections::{BTreeSet, HashMap};

use noetl_core::Result;
use noetl_pb::{AggregateCall, Column, Expr, Hop, SortKey, TopN, WindowCall};

use crate::{predicate, scalar, too_complex};

pub(crate) type Id = u32;
pub(crate) type Ids = BTreeSet<Id>;

/// Subqueries and grouping sets copy their inputs. This bounds how far that may go.
const MAX_COLUMNS: usize = 100_000;

/// The name and type of every id.
#[derive(Default)]
pub(crate) struct Columns(Vec<Column>);

impl Columns {
    pub(crate) fn add(&mut self, name: &str, type_name: &str) -> Id {
        self.0.push(Column::new(name, type_name));
        self.0.len() as Id - 1
    }

    /// A new column with the same name and type.
    pub(crate) fn duplicate(&mut self, id: Id) -> Id {
        self.0.push(self.get(id).clone());
        self.0.len() as Id - 1
    }

    pub(crate) fn get(&self, id: Id) -> &Column {
        &self.0[id as usize]
    }

    pub(crate) fn expr(&self, id: Id) -> Expr {
        scalar::column(id, &self.get(id).r#type)
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        match self.0.len() {
            ..=MAX_COLUMNS => Ok(()),
            _ => Err(too_complex(format!("its plan has more than {MAX_COLUMNS} columns"))),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Rel {
    pub(crate) op: Op,
    pub(crate) inputs: Vec<Rel>,
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// `columns` pairs ids with positions in the source, as which `key` is given.
    Scan {
        source: usize,
        columns: Vec<(Id, u32)>,
        key: Option<Vec<u32>>,
    },
    Values {
        columns: Vec<Id>,
        rows: Vec<Vec<Expr>>,
    },
    Now(Id),
    /// Adds columns, each computed from the input alone.
    Map(Vec<(Id, Expr)>),
    Filter(Vec<Expr>),
    Join(Kind, Vec<Expr>),
    Temporal(Temporal),
    /// The group columns keep their ids.
    Aggregate {
        group: Vec<Id>,
        calls: Vec<(Id, AggregateCall)>,
    },
    /// `sources` has, for each input, the ids that become `columns`.
    Union {
        columns: Vec<Id>,
        sources: Vec<Vec<Id>>,
    },
    TopN {
        top: TopN,
        rank: Option<Id>,
    },
    Window {
        partition: Vec<Id>,
        order: Vec<SortKey>,
        calls: Vec<(Id, WindowCall)>,
    },
    Hop {
        hop: Hop,
        start: Id,
    },
    /// Pairs of an element and its array.
    Unnest(Vec<(Id, Id)>),
    Repeat(Id),
}

/// An `ASOF JOIN`, or with no `time` a lookup join. Each pair is a left column and a right one.
#[derive(Clone, Debug)]
pub(crate) struct Temporal {
    pub(crate) keys: Vec<[Id; 2]>,
    pub(crate) time: Option<([Id; 2], &'static str)>,
    pub(crate) is_outer: bool,
}

/// A right join is a left join with its inputs swapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Inner,
    Left,
    Full,
    Semi,
    Anti,
    Mark(Id),
}

impl Kind {
    pub(crate) fn emits_right(self) -> bool {
        matches!(self, Self::Inner | Self::Left | Self::Full)
    }
}

impl Op {
    fn edit_definitions(&mut self, edit: &mut dyn FnMut(&mut Id)) {
        match self {
            Self::Scan { columns, .. } | Self::Unnest(columns) => {
                columns.iter_mut().for_each(|pair| edit(&mut pair.0));
            }
            Self::Values { columns, .. } | Self::Union { columns, .. } => {
                columns.iter_mut().for_each(edit);
            }
            Self::Map(definitions) => definitions.iter_mut().for_each(|pair| edit(&mut pair.0)),
            Self::Aggregate { calls, .. } => calls.iter_mut().for_each(|pair| edit(&mut pair.0)),
            Self::Window { calls, .. } => calls.iter_mut().for_each(|pair| edit(&mut pair.0)),
            Self::Now(id)
            | Self::Join(Kind::Mark(id), _)
            | Self::Hop { start: id, .. }
            | Self::TopN { rank: Some(id), .. } => edit(id),
            Self::Filter(_)
            | Self::Join(..)
            | Self::Temporal(_)
            | Self::TopN { .. }
            | Self::Repeat(_) => {}
        }
    }

    pub(crate) fn edit_uses(&mut self, edit: &mut dyn FnMut(&mut Id)) {
        match self {
            Self::Scan { .. } | Self::Values { .. } | Self::Now(_) => {}
            Self::Map(definitions) => {
                definitions.iter_mut().for_each(|pair| scalar::edit_ids(&mut pair.1, edit));
            }
            Self::Filter(predicates) | Self::Join(_, predicates) => {
                predicates.iter_mut().for_each(|predicate| scalar::edit_ids(predicate, edit));
            }
            Self::Temporal(Temporal { keys, time, .. }) => {
                keys.iter_mut().chain(time.as_mut().map(|own| &mut own.0)).flatten().for_each(edit);
            }
            Self::Aggregate { group, calls } => {
                group.iter_mut().for_each(&mut *edit);
                calls.iter_mut().for_each(|(_, call)| edit_call(call, edit));
            }
            Self::Union { sources, .. } => sources.iter_mut().flatten().for_each(edit),
            Self::TopN { top, .. } => {
                top.partition.iter_mut().for_each(&mut *edit);
                top.order.iter_mut().for_each(|key| edit(&mut key.column));
            }
            Self::Window { partition, order, calls } => {
                partition.iter_mut().for_each(&mut *edit);
                order.iter_mut().for_each(|key| edit(&mut key.column));
                calls.iter_mut().flat_map(|pair| &mut pair.1.call).for_each(|c| edit_call(c, edit));
            }
            Self::Hop { hop, .. } => edit(&mut hop.time_column),
            Self::Unnest(columns) => columns.iter_mut().for_each(|pair| edit(&mut pair.1)),
            Self::Repeat(count) => edit(count),
        }
    }

    pub(crate) fn definitions(&self) -> Ids {
        let mut ids = Ids::new();
        self.clone().edit_definitions(&mut |id| ids.extend([*id]));
        ids
    }

    pub(crate) fn uses(&self) -> Ids {
        let mut ids = Ids::new();
        self.clone().edit_uses(&mut |id| ids.extend([*id]));
        ids
    }

    /// Whether what it does with a row depends on no other row.
    pub(crate) fn is_row_wise(&self) -> bool {
        matches!(
            self,
            Self::Map(_) | Self::Filter(_) | Self::Hop { .. } | Self::Unnest(_) | Self::Repeat(_)
        )
    }

    /// The grouping or partition columns, for an operator that has them.
    pub(crate) fn partition_mut(&mut self) -> Option<&mut Vec<Id>> {
        match self {
            Self::Aggregate { group: partition, .. }
            | Self::TopN { top: TopN { partition, .. }, .. }
            | Self::Window { partition, .. } => Some(partition),
            _ => None,
        }
    }
}

fn edit_call(call: &mut AggregateCall, edit: &mut dyn FnMut(&mut Id)) {
    call.arguments.iter_mut().chain(&mut call.filter).for_each(&mut *edit);
    call.order.iter_mut().for_each(|key| edit(&mut key.column));
}

/// Whether the call goes by rows' positions alone, and so may be given a finer order.
fn ignores_peers(window: &WindowCall) -> bool {
    let function = window.call.as_ref().map_or("", |call| &call.function);
    matches!(function, "row_number" | "lag" | "lead")
}

/// One row with no columns.
impl Default for Rel {
    fn default() -> Self {
        Self::leaf(Op::Values { columns: Vec::new(), rows: vec![Vec::new()] })
    }
}

impl Rel {
    pub(crate) fn leaf(op: Op) -> Self {
        Self { op, inputs: Vec::new() }
    }

    pub(crate) fn then(self, op: Op) -> Self {
        Self { op, inputs: vec![self] }
    }

    pub(crate) fn map(self, definitions: Vec<(Id, Expr)>) -> Self {
        if definitions.is_empty() { self } else { self.then(Op::Map(definitions)) }
    }

    pub(crate) fn filter(self, predicates: Vec<Expr>) -> Self {
        if predicates.is_empty() { self } else { self.then(Op::Filter(predicates)) }
    }

    pub(crate) fn join(self, kind: Kind, right: Self, on: Vec<Expr>) -> Self {
        match kind {
            Kind::Inner if right.is_unit() => self.filter(on),
            Kind::Inner if self.is_unit() => right.filter(on),
            _ => Self { op: Op::Join(kind, on), inputs: vec![self, right] },
        }
    }

    fn is_unit(&self) -> bool {
        matches!(&self.op, Op::Values { columns, rows } if columns.is_empty() && rows.len() == 1)
    }

    /// Applies a step that takes the relation by value.
    pub(crate) fn update(&mut self, step: impl FnOnce(Self) -> Self) {
        *self = step(std::mem::take(self));
    }

    /// A column of this relation that holds `expr`, added if need be.
    pub(crate) fn bind(&mut self, expr: Expr, name: &str, columns: &mut Columns) -> Id {
        if let Some(id) = scalar::as_column(&expr).filter(|id| self.outputs().contains(id)) {
            return id;
        }
        if let Op::Map(definitions) = &mut self.op {
            if let Some((id, _)) = definitions.iter().find(|(_, defined)| *defined == expr) {
                return *id;
            }
            if !scalar::touches(&expr, &definitions.iter().map(|pair| pair.0).collect()) {
                let id = columns.add(name, &expr.r#type);
                definitions.push((id, expr));
                return id;
            }
        }
        let id = columns.add(name, &expr.r#type);
        self.update(|rel| rel.map(vec![(id, expr)]));
        id
    }

    pub(crate) fn outputs(&self) -> Ids {
        let mut ids = match &self.op {
            Op::Aggregate { group, .. } => group.iter().copied().collect(),
            Op::Union { .. } => Ids::new(),
            _ => self.inputs.first().map(Self::outputs).unwrap_or_default(),
        };
        if matches!(self.op, Op::Join(kind, _) if kind.emits_right())
            || matches!(self.op, Op::Temporal(_))
        {
            ids.extend(self.inputs[1].outputs());
        }
        ids.extend(self.op.definitions());
        ids
    }

    pub(crate) fn walk(&self, visit: &mut dyn FnMut(&Op)) {
        self.inputs.iter().for_each(|input| input.walk(visit));
        visit(&self.op);
    }

    fn walk_mut(&mut self, visit: &mut dyn FnMut(&mut Op)) {
        self.inputs.iter_mut().for_each(|input| input.walk_mut(visit));
        visit(&mut self.op);
    }

    /// Which of `ids` some operator in here uses.
    pub(crate) fn references(&self, ids: &Ids) -> Ids {
        let mut found = Ids::new();
        self.walk(&mut |op| found.extend(op.uses().intersection(ids)));
        found
    }

    /// A copy that defines ids of its own, and what became of each old one.
    pub(crate) fn copy(&self, columns: &mut Columns) -> Result<(Self, HashMap<Id, Id>)> {
        let (mut copy, mut renamed) = (self.clone(), HashMap::new());
        copy.walk_mut(&mut |op| {
            op.edit_uses(&mut |id| *id = *renamed.get(id).unwrap_or(id));
            op.edit_definitions(&mut |id| {
                *id = *renamed.entry(*id).or_insert_with(|| columns.duplicate(*id));
            });
        });
        columns.check_size()?;
        Ok((copy, renamed))
    }

    /// Where rows tie, an operator picks by the columns that it happens to carry. This spells the
    /// choice out, so that two copies of the relation agree whatever is pruned from each.
    pub(crate) fn break_ties(&mut self) {
        self.inputs.iter_mut().for_each(Self::break_ties);
        let order = match &mut self.op {
            Op::TopN { top, .. } if !top.with_ties => &mut top.order,
            Op::Window { order, calls, .. }
                if calls.iter().all(|(_, call)| ignores_peers(call)) =>
            {
                order
            }
            _ => return,
        };
        let rest = &self.inputs[0].outputs() - &order.iter().map(|key| key.column).collect();
        order.extend(rest.into_iter().map(|column| SortKey { column, ..SortKey::default() }));
    }

    pub(crate) fn is_one_row(&self) -> bool {
        match &self.op {
            Op::Values { rows, .. } => rows.len() == 1,
            Op::Now(_) => true,
            Op::Aggregate { group, .. } => group.is_empty(),
            Op::Map(_) | Op::Window { .. } | Op::Join(Kind::Mark(_), _) => {
                self.inputs[0].is_one_row()
            }
            Op::Join(Kind::Inner, on) => on.is_empty() && self.inputs.iter().all(Self::is_one_row),
            _ => false,
        }
    }

    /// Whether no two rows are alike in `ids`. With no ids: whether there is at most one row.
    pub(crate) fn is_unique_on(&self, ids: &Ids) -> bool {
        let all_in = |columns: &[Id]| columns.iter().all(|id| ids.contains(id));
        match &self.op {
            Op::Scan { columns, key: Some(key), .. } => key
                .iter()
                .all(|position| columns.iter().any(|(id, at)| at == position && ids.contains(id))),
            Op::Values { rows, .. } => rows.len() <= 1,
            Op::Now(_) => true,
            Op::Aggregate { group, .. } => all_in(group),
            Op::TopN { top, .. }
                if top.limit == Some(1) && !top.with_ties && all_in(&top.partition) =>
            {
                true
            }
            Op::Map(_) | Op::TopN { .. } | Op::Window { .. } => self.inputs[0].is_unique_on(ids),
            Op::Filter(predicates) => self.inputs[0].is_unique_given(ids, predicates),
            Op::Join(Kind::Inner | Kind::Left, on) => {
                self.inputs[1].is_unique_given(ids, on) && self.inputs[0].is_unique_on(ids)
            }
            Op::Join(kind, _) => !kind.emits_right() && self.inputs[0].is_unique_on(ids),
            _ => false,
        }
    }

    /// `is_unique_on`, among the rows that satisfy `predicates` for one value of all foreign columns.
    pub(crate) fn is_unique_given(&self, ids: &Ids, predicates: &[Expr]) -> bool {
        self.is_unique_on(&(ids | &predicate::pinned(predicates, &self.outputs())))
    }

    /// Whether `id` is part of a primary key that no outer join has padded.
    pub(crate) fn is_never_null(&self, id: Id) -> bool {
        match &self.op {
            Op::Scan { columns, key: Some(key), .. } => {
                columns.iter().any(|(column, at)| *column == id && key.contains(at))
            }
            Op::Join(Kind::Full, _) => false,
            Op::Join(Kind::Inner, _) => self.inputs.iter().any(|input| input.is_never_null(id)),
            _ => self.inputs.first().is_some_and(|input| input.is_never_null(id)),
        }
    }
}

/// A call of one of the aggregates that rewrites introduce, with a new column for its result.
pub(crate) fn aggregate_call(
    function: &str,
    argument: Id,
    result_type: &str,
    columns: &mut Columns,
) -> (Id, AggregateCall) {
    let call = AggregateCall {
        function: function.to_owned(),
        arguments: vec![argument],
        argument_types: vec![columns.get(argument).r#type.clone()],
        result_type: result_type.to_owned(),
        ..AggregateCall::default()
    };
    (columns.add(function, result_type), call)
}

/// The ids in order of first appearance.
pub(crate) fn distinct(ids: impl IntoIterator<Item = Id>) -> Vec<Id> {
    let mut seen = Ids::new();
    ids.into_iter().filter(|id| seen.insert(*id)).collect()
}
