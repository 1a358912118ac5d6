//! Evaluates a planned expression over columns. `CASE`, `COALESCE`, `AND` and `OR` evaluate an
//! operand only for the rows that need it, so that no other row can make it fail.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array, new_empty_array, new_null_array},
    compute,
};
use noetl_core::{Error, Result};
use noetl_pb::{Call, Expr, expr::Kind};
use noetl_types::{Locale, Type};

use crate::{
    call::Value,
    coerce::Argument,
    foreign::Foreign,
    functions::{COMPARISONS, takes_regex},
    registry::{self, Function},
};

#[derive(Debug)]
pub struct Evaluator {
    root: Node,
    /// The one that was current when it was made.
    locale: Locale,
}

#[derive(Debug)]
struct Node {
    ty: Type,
    operation: Operation,
    operands: Vec<Node>,
    /// If so, it may also run on rows that do not need it.
    cannot_fail: bool,
}

#[derive(Debug)]
enum Operation {
    Column(usize),
    Constant(ArrayRef),
    Cast,
    Case,
    /// A `CASE` whose conditions test only its first operand, which they read as column 0.
    CaseOf,
    Coalesce,
    /// `OR`, which a true operand decides, or `AND`, which a false one does.
    Connective {
        decisive: bool,
    },
    Function(Function),
    Foreign(Box<Foreign>),
}

/// The rows being evaluated: all of a batch, or some.
#[derive(Clone)]
struct Selection<'a> {
    columns: &'a [ArrayRef],
    rows: usize,
    chosen: Option<UInt32Array>,
}

impl Selection<'_> {
    fn narrow(&self, rows: &[u32]) -> Self {
        let chosen = match &self.chosen {
            _ if rows.len() == self.rows => return self.clone(),
            Some(outer) => {
                UInt32Array::from_iter_values(rows.iter().map(|row| outer.value(*row as usize)))
            }
            None => rows.to_vec().into(),
        };
        Self { columns: self.columns, rows: rows.len(), chosen: Some(chosen) }
    }
}

impl Evaluator {
    pub fn new(expr: &Expr) -> Result<Self> {
        Ok(Self { root: Node::compile(expr)?, locale: Locale::current() })
    }

    pub fn result_type(&self) -> &Type {
        &self.root.ty
    }

    pub fn evaluate(&self, columns: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let all = Selection { columns, rows, chosen: None };
        self.locale.enter(|| self.root.evaluate(&all))?.expand(rows)
    }

    /// Gives NULL for each row that fails, and reports those rows in order.
    pub fn evaluate_lenient(
        &self,
        columns: &[ArrayRef],
        rows: usize,
        on_error: &mut dyn FnMut(usize, Error),
    ) -> ArrayRef {
        let nulls = |rows| new_null_array(&self.root.ty.arrow(), rows);
        let (mut pending, mut pieces) = (vec![(0, rows)], Vec::new());
        while let Some((start, length)) = pending.pop() {
            let slice = |column: &ArrayRef| column.slice(start, length);
            match self.evaluate(&columns.iter().map(slice).collect::<Vec<_>>(), length) {
                Ok(piece) => pieces.push(piece),
                Err(error) if length == 1 => {
                    on_error(start, error);
                    pieces.push(nulls(1));
                }
                Err(_) => {
                    pending.extend([(start + length / 2, length - length / 2), (start, length / 2)])
                }
            }
        }
        let pieces: Vec<_> = pieces.iter().map(AsRef::as_ref).collect();
        compute::concat(&pieces).unwrap_or_else(|error| {
            on_error(0, error.into());
            nulls(rows)
        })
    }
}

impl Node {
    /// Works a node with constant operands out at once, unless that fails.
    fn new(ty: Type, operation: Operation, operands: Vec<Self>, infallible: bool) -> Self {
        let cannot_fail = infallible && operands.iter().all(|operand| operand.cannot_fail);
        let constant = !matches!(operation, Operation::Column(_))
            && operands.iter().all(|operand| operand.constant().is_some());
        let node = Self { ty, operation, operands, cannot_fail };
        match constant.then(|| node.evaluate(&Selection { columns: &[], rows: 1, chosen: None })) {
            Some(Ok(value)) => Self {
                operation: Operation::Constant(value.array),
                operands: Vec::new(),
                cannot_fail: true,
                ..node
            },
            _ => node,
        }
    }

    fn constant(&self) -> Option<&ArrayRef> {
        match &self.operation {
            Operation::Constant(value) => Some(value),
            _ => None,
        }
    }

    fn cast(self, to: &Type) -> Self {
        if self.ty == *to {
            return self;
        }
        let widens = matches!(
            (&self.ty, to),
            (Type::Int2, Type::Int4) | (Type::Int2 | Type::Int4, Type::Int8)
        );
        Self::new(to.clone(), Operation::Cast, vec![self], widens)
    }

    fn compile(expr: &Expr) -> Result<Self> {
        let ty: Type = expr.r#type.parse()?;
        let leaf =
            match expr.kind.as_ref().ok_or_else(|| Error::corrupt("an expression is empty"))? {
                Kind::Column(index) => Operation::Column(*index as usize),
                Kind::Literal(literal) => {
                    Operation::Constant(noetl_types::literal(&ty, literal.text.as_deref())?)
                }
                Kind::Call(call) => {
                    if let Some(shared) = Self::case_of(call, &ty)? {
                        return Ok(shared);
                    }
                    let mut operands: Vec<_> =
                        call.arguments.iter().map(Self::compile).collect::<Result<_>>()?;
                    if takes_regex(&call.function)
                        && operands.get(1).is_some_and(|own| own.ty == Type::Text)
                    {
                        let pattern = operands.remove(1);
                        operands.insert(1, Self::call("stored_regex", vec![pattern], &Type::Text)?);
                    }
                    return Ok(Self::call(&call.function, operands, &ty)?.cast(&ty));
                }
            };
        Ok(Self::new(ty, leaf, Vec::new(), true))
    }

    /// Computes once the value that every condition of a `CASE` tests, if there is one. The first
    /// condition needs it in every row, so no more rows can fail.
    fn case_of(call: &Call, ty: &Type) -> Result<Option<Self>> {
        let count = call.arguments.len();
        if call.function != "case" || count < 3 || count.is_multiple_of(2) {
            return Ok(None);
        }
        let mut subject = &call.arguments[0];
        while let Some(Kind::Call(test)) = &subject.kind
            && is_test(&test.function)
            && let Some(first) = test.arguments.first()
        {
            subject = first;
        }
        let mut arguments = call.arguments.clone();
        if !arguments[..count - 1]
            .iter_mut()
            .step_by(2)
            .all(|condition| refer_to(subject, condition))
        {
            return Ok(None);
        }
        let mut operands = vec![Self::compile(subject)?];
        for (index, argument) in arguments.iter().enumerate() {
            let is_condition = index % 2 == 0 && index + 1 < count;
            operands.push(Self::compile(argument)?.cast(if is_condition {
                &Type::Bool
            } else {
                ty
            }));
        }
        Ok(Some(Self::new(ty.clone(), Operation::CaseOf, operands, true)))
    }

    fn call(name: &str, mut operands: Vec<Self>, ty: &Type) -> Result<Self> {
        let count = operands.len();
        let typed = |operands: Vec<Self>, wanted: &dyn Fn(usize) -> Type| {
            operands.into_iter().enumerate().map(|(i, operand)| operand.cast(&wanted(i))).collect()
        };
        Ok(match name {
            "cast" if count == 1 => operands.remove(0),
            "and" | "or" if count > 0 => {
                let operation = Operation::Connective { decisive: name == "or" };
                Self::new(Type::Bool, operation, typed(operands, &|_| Type::Bool), true)
            }
            "case" if count % 2 == 1 => {
                let wanted = |i| if i % 2 == 0 && i + 1 < count { Type::Bool } else { ty.clone() };
                Self::new(ty.clone(), Operation::Case, typed(operands, &wanted), true)
            }
            "coalesce" if count > 0 => {
                Self::new(ty.clone(), Operation::Coalesce, typed(operands, &|_| ty.clone()), true)
            }
            // A long chain of one operator is stored flat, and means `(a + b) + c`.
            _ if count > 2 && registry::is_operator(name) => {
                let first = operands.remove(0);
                operands
                    .into_iter()
                    .try_fold(first, |left, right| Self::call(name, vec![left, right], ty))?
            }
            _ if registry::contains(name) => {
                let arguments: Vec<_> =
                    operands.iter().map(|o| Argument::Typed(o.ty.clone())).collect();
                let function = registry::resolve(name, &arguments)?;
                let operands = typed(operands, &|index| function.arguments[index].clone());

                Self::new(
                    function.result.clone(),
                    Operation::Function(function),
                    operands,
                    is_test(name),
                )
            }
            _ => {
                let arguments: Vec<_> = operands.iter().map(|o| (&o.ty, o.constant())).collect();
                let foreign = Box::new(Foreign::new(name, &arguments)?);
                Self::new(ty.clone(), Operation::Foreign(foreign), operands, false)
            }
        })
    }

    fn evaluate(&self, scope: &Selection) -> Result<Value> {
        if scope.rows == 0 {
            return Ok(Value::column(new_empty_array(&self.ty.arrow())));
        }
        let operands =
            || self.operands.iter().map(|o| o.evaluate(scope)).collect::<Result<Vec<_>>>();
        match &self.operation {
            Operation::Column(index) => {
                let column = scope.columns.get(*index);
                let column = column.ok_or_else(|| Error::internal(format!("no column {index}")))?;
                let column = match &scope.chosen {
                    Some(chosen) => compute::take(column, chosen, None)?,
                    None => column.clone(),
                };
                Value::column(column).cast(&self.ty)
            }
            Operation::Constant(value) => Ok(Value::scalar(value.clone())),
            Operation::Cast => self.operands[0].evaluate(scope)?.cast(&self.ty),
            Operation::Case => Self::case(&self.operands, scope, scope),
            Operation::CaseOf => {
                let columns = &[self.operands[0].evaluate(scope)?.expand(scope.rows)?];
                Self::case(
                    &self.operands[1..],
                    &Selection { columns, rows: scope.rows, chosen: None },
                    scope,
                )
            }
            Operation::Coalesce => self.coalesce(scope),
            Operation::Connective { decisive } => self.connective(*decisive, scope),
            Operation::Function(function) => function.invoke(&operands()?, scope.rows, &self.ty),
            Operation::Foreign(foreign) => foreign.invoke(&operands()?, scope.rows)?.cast(&self.ty),
        }
    }

    /// The conditions read `tested`, which has the same rows as `scope`.
    fn case(operands: &[Self], tested: &Selection, scope: &Selection) -> Result<Value> {
        let mut merge = BranchResults::new(scope.rows);
        let mut open: Vec<u32> = (0..scope.rows as u32).collect();
        for branch in operands.chunks(2) {
            let (taken, result) = match branch {
                // Testing every row costs less than gathering most of them.
                [condition, result]
                    if condition.cannot_fail
                        && tested.chosen.is_none()
                        && open.len() * 2 >= scope.rows =>
                {
                    let verdicts = condition.evaluate(tested)?.expand(scope.rows)?;
                    let verdicts = verdicts.as_boolean();
                    let holds = |row: &mut u32| {
                        verdicts.is_valid(*row as usize) && verdicts.value(*row as usize)
                    };
                    (open.extract_if(.., holds).collect(), result)
                }
                [condition, result] => {
                    let verdicts = condition.evaluate(&tested.narrow(&open))?.expand(open.len())?;
                    let mut verdicts = verdicts.as_boolean().iter();
                    (open.extract_if(.., |_| verdicts.next() == Some(Some(true))).collect(), result)
                }
                otherwise => (std::mem::take(&mut open), &otherwise[0]),
            };
            merge.place(result.evaluate(&scope.narrow(&taken))?, &taken);
        }
        merge.finish()
    }

    fn coalesce(&self, scope: &Selection) -> Result<Value> {
        let mut merge = BranchResults::new(scope.rows);
        let mut open: Vec<u32> = (0..scope.rows as u32).collect();
        for operand in &self.operands {
            let value = operand.evaluate(&scope.narrow(&open))?;
            let nulls = value.array.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
            if nulls.is_none() && open.len() == scope.rows {
                return Ok(value);
            }
            let unknown =
                |index: &usize| nulls.as_ref().is_some_and(|n| n.is_null(value.index(*index)));
            let rest = (0..open.len()).filter(unknown).map(|index| open[index]).collect();
            merge.place(value, &open);
            open = rest;
        }
        merge.finish()
    }

    fn connective(&self, decisive: bool, scope: &Selection) -> Result<Value> {
        let whole = |operand: &Self| operand.evaluate(scope)?.expand(scope.rows);
        let mut so_far = whole(&self.operands[0])?.as_boolean().clone();
        for operand in &self.operands[1..] {
            let next = if operand.cannot_fail {
                whole(operand)?.as_boolean().clone()
            } else {
                let undecided = |(row, verdict)| (verdict != Some(decisive)).then_some(row);
                let open: Vec<u32> = (0..).zip(&so_far).filter_map(undecided).collect();
                let values = operand.evaluate(&scope.narrow(&open))?.expand(open.len())?;
                let mut values = values.as_boolean().iter();
                let spread =
                    |verdict| if verdict == Some(decisive) { verdict } else { values.next()? };
                so_far.iter().map(spread).collect::<BooleanArray>()
            };
            so_far =
                (if decisive { compute::or_kleene } else { compute::and_kleene })(&so_far, &next)?;
        }
        Ok(Value::column(Arc::new(so_far)))
    }
}

/// Whether a function compares values or joins such verdicts. None of these can fail.
fn is_test(name: &str) -> bool {
    COMPARISONS.contains(&name)
        || matches!(name, "and" | "or" | "not" | "is_null" | "is_not_null" | "in")
}

/// Puts column 0 in place of `subject`, and says whether only tests and literals are left.
fn refer_to(subject: &Expr, expr: &mut Expr) -> bool {
    if expr == subject {
        expr.kind = Some(Kind::Column(0));
        return true;
    }
    match &mut expr.kind {
        Some(Kind::Call(call)) => {
            is_test(&call.function)
                && call.arguments.iter_mut().all(|argument| refer_to(subject, argument))
        }
        other => matches!(other, Some(Kind::Literal(_))),
    }
}

/// Puts the values of several branches, each for some rows, back in row order.
struct BranchResults {
    sources: Vec<ArrayRef>,
    picks: Vec<(usize, usize)>,
}

impl BranchResults {
    fn new(rows: usize) -> Self {
        Self { sources: Vec::new(), picks: vec![(0, 0); rows] }
    }

    fn place(&mut self, value: Value, rows: &[u32]) {
        for (index, row) in rows.iter().enumerate() {
            self.picks[*row as usize] = (self.sources.len(), value.index(index));
        }
        self.sources.push(value.array);
    }

    fn finish(self) -> Result<Value> {
        let sources: Vec<_> = self.sources.iter().map(AsRef::as_ref).collect();
        Ok(Value::column(compute::interleave(&sources, &self.picks)?))
    }
}
