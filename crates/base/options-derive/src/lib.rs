//! `#[derive(Options)]`. The trait in `noetl-options` describes what it reads.

use proc_macro::TokenStream;
use quote::{ToTokens, quote};
use syn::{
    Attribute, Data, DataEnum, DeriveInput, Error, Expr, ExprLit, Field, Lit, Result, Type,
    ext::IdentExt, parse_macro_input,
};

#[proc_macro_derive(Options, attributes(option))]
pub fn derive_options(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    implement(&input).unwrap_or_else(|error| error.to_compile_error().into())
}

fn implement(input: &DeriveInput) -> Result<TokenStream> {
    let shape = match &input.data {
        Data::Struct(data) => {
            let all_default = serde_attributes(&input.attrs)?.default;
            let keys = data.fields.iter().map(|field| add_keys(field, all_default));
            let keys = keys.collect::<Result<Vec<_>>>()?;
            quote!({
                #[allow(unused_mut)]
                let mut keys = Vec::new();
                #(#keys)*
                ::noetl_options::Shape::Mapping(keys)
            })
        }
        Data::Enum(data) => {
            let words = words(data);
            quote!(::noetl_options::Shape::Choice(&[#(#words),*]))
        }
        Data::Union(_) => return Err(Error::new_spanned(input, "expected a struct or an enum")),
    };
    let name = &input.ident;
    let implementation = quote! {
        impl ::noetl_options::Options for #name {
            fn shape() -> ::noetl_options::Shape { #shape }
        }
    };
    Ok(implementation.into())
}

/// The statement that adds a field's key, or those of a flattened field, to `keys`.
fn add_keys(field: &Field, all_default: bool) -> Result<impl ToTokens> {
    let (ty, serde) = (&field.ty, serde_attributes(&field.attrs)?);
    if serde.skip {
        return Ok(quote!());
    }
    if serde.flatten {
        return Ok(quote!(keys.extend(<#ty as ::noetl_options::Options>::keys());));
    }
    let (mut shape, mut retune) = (quote!(<#ty as ::noetl_options::Options>::shape()), false);
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("option")) {
        attribute.parse_nested_meta(|item| {
            if item.path.is_ident("retune") {
                retune = true;
            } else if item.path.is_ident("shape") {
                let given: Expr = item.value()?.parse()?;
                shape = quote!({ use ::noetl_options::Shape::*; #given });
            } else {
                return Err(item.error("expected `shape = …` or `retune`"));
            }
            Ok(())
        })?;
    }
    let (Some(name), Some(help)) = (&field.ident, help(&field.attrs)) else {
        return Err(Error::new_spanned(field, "an option needs a name and a doc comment"));
    };
    let name = name.unraw().to_string();
    let required = !(all_default || serde.default || is_option(ty));
    Ok(quote! {
        keys.push(::noetl_options::Key {
            name: #name, shape: #shape, help: #help, required: #required, retune: #retune,
        });
    })
}

#[derive(Default)]
struct SerdeAttributes {
    default: bool,
    flatten: bool,
    skip: bool,
}

fn serde_attributes(attributes: &[Attribute]) -> Result<SerdeAttributes> {
    let mut found = SerdeAttributes::default();
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("serde")) {
        attribute.parse_nested_meta(|item| {
            if ["rename", "rename_all", "alias"].iter().any(|name| item.path.is_ident(name)) {
                return Err(item.error("an option has the name of its field"));
            }
            found.default |= item.path.is_ident("default");
            found.flatten |= item.path.is_ident("flatten");
            found.skip |= item.path.is_ident("skip");
            if let Ok(value) = item.value() {
                value.parse::<Expr>()?;
            }
            Ok(())
        })?;
    }
    Ok(found)
}

/// The first paragraph of a doc comment, without its full stop.
fn help(attributes: &[Attribute]) -> Option<String> {
    let docs = attributes.iter().filter(|attribute| attribute.path().is_ident("doc"));
    let lines = docs.filter_map(|doc| match &doc.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(line), .. }) => Some(line.value().trim().to_owned()),
        _ => None,
    });
    let paragraph = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
    Some(paragraph.trim_end_matches('.').to_owned()).filter(|help| !help.is_empty())
}

fn is_option(ty: &Type) -> bool {
    matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == "Option"))
}

/// The variants' names, as serde's `rename_all = "snake_case"` spells them.
fn words(data: &DataEnum) -> Vec<String> {
    let snake_case = |name: String| {
        let mut word = String::new();
        for c in name.chars() {
            word.extend((c.is_uppercase() && !word.is_empty()).then_some('_'));
            word.push(c.to_ascii_lowercase());
        }
        word
    };
    data.variants.iter().map(|variant| snake_case(variant.ident.to_string())).collect()
}
