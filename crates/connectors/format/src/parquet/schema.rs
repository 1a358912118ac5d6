//! Changes to the tree of a Parquet schema.

use std::sync::Arc;

use parquet::{
    basic::Type as Physical,
    errors::Result,
    schema::types::{PrimitiveTypeBuilder, Type, TypePtr},
};

/// Replaces each node, after those inside it. So leaves come in the order of their columns.
pub(super) fn map_nodes(
    node: &TypePtr,
    map: &mut dyn FnMut(&Type) -> Result<Option<Type>>,
) -> Result<TypePtr> {
    let node = match &**node {
        Type::GroupType { basic_info, fields } => {
            let fields = fields.iter().map(|field| map_nodes(field, map)).collect::<Result<_>>()?;
            Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields })
        }
        Type::PrimitiveType { .. } => node.clone(),
    };
    Ok(map(&node)?.map_or(node, Arc::new))
}

/// A leaf in the place of this one, with no annotation. An `INT96` becomes its 12 bytes.
pub(super) fn bare(leaf: &Type) -> PrimitiveTypeBuilder<'_> {
    let (physical, length) = match *leaf {
        Type::PrimitiveType { physical_type, type_length, .. }
            if physical_type != Physical::INT96 =>
        {
            (physical_type, type_length)
        }
        _ => (Physical::FIXED_LEN_BYTE_ARRAY, 12),
    };
    let builder = Type::primitive_type_builder(leaf.name(), physical).with_length(length);
    builder.with_repetition(leaf.get_basic_info().repetition())
}
