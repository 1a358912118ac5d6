//! The functions and operators by name, and the choice among their overloads.

use std::{collections::HashMap, sync::LazyLock};

use arrow::array::ArrayRef;
use noetl_core::{Error, Result};
use noetl_types::Type;

use crate::{
    call::{Call, Value},
    coerce::{self, Argument},
    functions,
};

/// The types that the arguments are cast to, and the type of the result.
pub(crate) type Signature = (Vec<Type>, Type);
type Kernel = dyn Fn(Call<'_>) -> Result<ArrayRef> + Send + Sync;
type Typing = dyn Fn(&[Argument]) -> Option<Signature> + Send + Sync;

/// A generic overload loses to an exact one, and beats one that needs a cast.
const GENERIC_COST: u32 = 5;

enum Accepts {
    Fixed(Signature),
    Generic(Box<Typing>),
}

struct Overload {
    accepts: Accepts,
    kernel: usize,
}

#[derive(Default)]
pub(crate) struct Registry {
    overloads: HashMap<String, Vec<Overload>>,
    kernels: Vec<Box<Kernel>>,
}

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut registry = Registry::default();
    functions::register(&mut registry);
    registry
});

impl Registry {
    /// `names` are separated by commas.
    pub(crate) fn fixed(
        &mut self,
        names: &str,
        arguments: &[Type],
        result: Type,
        kernel: impl Fn(Call<'_>) -> Result<ArrayRef> + Send + Sync + 'static,
    ) {
        self.add(names, &|| Accepts::Fixed((arguments.to_vec(), result.clone())), Box::new(kernel));
    }

    /// A function whose types follow from those of its arguments.
    pub(crate) fn generic(
        &mut self,
        names: &str,
        typing: impl Fn(&[Argument]) -> Option<Signature> + Clone + Send + Sync + 'static,
        kernel: impl Fn(Call<'_>) -> Result<ArrayRef> + Send + Sync + 'static,
    ) {
        self.add(names, &|| Accepts::Generic(Box::new(typing.clone())), Box::new(kernel));
    }

    fn add(&mut self, names: &str, accepts: &dyn Fn() -> Accepts, kernel: Box<Kernel>) {
        for name in names.split(',') {
            let overload = Overload { accepts: accepts(), kernel: self.kernels.len() };
            self.overloads.entry(name.to_owned()).or_default().push(overload);
        }
        self.kernels.push(kernel);
    }
}

/// One overload, with its types settled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    pub(crate) arguments: Vec<Type>,
    pub(crate) result: Type,
    kernel: usize,
}

impl Function {
    /// Runs once if every argument is a scalar. `result` may narrow the overload's own type.
    pub(crate) fn invoke(&self, args: &[Value], rows: usize, result: &Type) -> Result<Value> {
        let scalar = args.iter().all(|arg| arg.scalar);
        let call = Call { args, rows: if scalar { 1 } else { rows }, result: &self.result };
        Value { array: REGISTRY.kernels[self.kernel](call)?, scalar }.cast(result)
    }
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    REGISTRY.overloads.keys().map(String::as_str)
}

pub fn contains(name: &str) -> bool {
    REGISTRY.overloads.contains_key(name)
}

pub(crate) fn is_operator(name: &str) -> bool {
    !name.starts_with(|c: char| c.is_ascii_alphabetic())
}

pub(crate) fn resolve(name: &str, arguments: &[Argument]) -> Result<Function> {
    let candidates = REGISTRY.overloads.get(name).into_iter().flatten().filter_map(|overload| {
        let (cost, (arguments, result)) = match &overload.accepts {
            Accepts::Fixed((types, _)) if types.len() != arguments.len() => return None,
            Accepts::Fixed(signature) => {
                let costs = arguments.iter().zip(&signature.0);
                let costs = costs.map(|(argument, ty)| coerce::cost(argument, ty, arguments));
                (costs.sum::<Option<u32>>()?, signature.clone())
            }
            Accepts::Generic(typing) => (GENERIC_COST, typing(arguments)?),
        };
        Some((cost, Function { arguments, result, kernel: overload.kernel }))
    });
    let best = candidates.min_by_key(|candidate| candidate.0);
    best.map(|best| best.1).ok_or_else(|| no_such_function(name, arguments))
}

pub(crate) fn no_such_function(name: &str, arguments: &[Argument]) -> Error {
    let types: Vec<_> = arguments.iter().map(Argument::name).collect();
    let message = match types.as_slice() {
        [left, right] if is_operator(name) => {
            format!("operator does not exist: {left} {name} {right}")
        }
        _ => format!("function {name}({}) does not exist", types.join(", ")),
    };
    Error::invalid(message).with_sqlstate("42883")
}
