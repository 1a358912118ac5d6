//! Generates the part of `proto/` that `api.txt` lists, and fails if any of that has changed.

use std::{collections::BTreeSet, env, error::Error, fs, mem, path::PathBuf};

use protox::prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    MethodDescriptorProto, OneofDescriptorProto, field_descriptor_proto::Label,
    source_code_info::Location,
};

const PROTO: &str = "../../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={PROTO}");
    let files: BTreeSet<_> = fs::read_dir(format!("{PROTO}/noetl/v1"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<_>>()?;
    let mut compiler = protox::Compiler::new([PROTO])?;
    compiler.include_source_info(true).open_files(files)?;
    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;

    let mut set = compiler.file_descriptor_set();
    let mut filter = Filter { unseen: include_str!("api.txt").lines().collect(), comments: vec![] };
    set.file.iter_mut().for_each(|file| filter.file(file));
    if let Some(item) = filter.unseen.first() {
        return Err(format!("`{item}` is released, but proto/ no longer has it").into());
    }
    Ok(tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(set)?)
}

struct Filter {
    /// The lines of `api.txt` that no item has matched yet.
    unseen: BTreeSet<&'static str>,
    /// The current file's. Each finds its item by a path of field numbers and list indexes, as
    /// Protobuf's `descriptor.proto` defines them.
    comments: Vec<Location>,
}

impl Filter {
    fn file(&mut self, file: &mut FileDescriptorProto) {
        self.comments = file.source_code_info.take().unwrap_or_default().location;
        self.messages(&mut file.message_type, &[4], "");
        self.enums(&mut file.enum_type, &[5], "");
        self.retain(&mut file.service, &[6], |service| format!("service {}", service.name()));
        for (index, service) in (0..).zip(&mut file.service) {
            let name = service.name().to_owned();
            self.retain(&mut service.method, &[6, index, 2], |rpc| describe_rpc(&name, rpc));
        }
        file.source_code_info.insert(Default::default()).location = mem::take(&mut self.comments);
    }

    fn messages(&mut self, messages: &mut Vec<DescriptorProto>, path: &[i32], scope: &str) {
        self.retain(messages, path, |message| format!("message {scope}{}", message.name()));
        for (index, message) in (0..).zip(messages) {
            let scope = format!("{scope}{}.", message.name());
            let list = |number| [path, &[index, number]].concat();
            let oneofs = &message.oneof_decl;
            self.retain(&mut message.field, &list(2), |own| describe_field(&scope, own, oneofs));
            self.messages(&mut message.nested_type, &list(3), &scope);
            self.enums(&mut message.enum_type, &list(4), &scope);
        }
    }

    fn enums(&mut self, enums: &mut Vec<EnumDescriptorProto>, path: &[i32], scope: &str) {
        self.retain(enums, path, |own| format!("enum {scope}{}", own.name()));
        for (index, own) in (0..).zip(enums) {
            let name = format!("{scope}{}", own.name());
            self.retain(&mut own.value, &[path, &[index, 2]].concat(), |value| {
                format!("{name}.{} = {}", value.name(), value.number())
            });
        }
    }

    /// Removes from the list at `path` what `api.txt` lacks, and keeps each comment with its item.
    fn retain<T>(&mut self, items: &mut Vec<T>, path: &[i32], describe: impl Fn(&T) -> String) {
        let is_listed: Vec<_> =
            items.iter().map(|item| self.unseen.remove(describe(item).as_str())).collect();
        self.comments.retain_mut(|comment| {
            let Some(&[index, ..]) = comment.path.strip_prefix(path) else { return true };
            let earlier = is_listed[..index as usize].iter().filter(|listed| **listed);
            comment.path[path.len()] = earlier.count() as i32;
            is_listed[index as usize]
        });
        let mut is_listed = is_listed.into_iter();
        items.retain(|_| is_listed.next() == Some(true));
    }
}

fn describe_field(
    scope: &str,
    field: &FieldDescriptorProto,
    oneofs: &[OneofDescriptorProto],
) -> String {
    let label = match field.oneof_index {
        _ if field.proto3_optional() => "optional ".to_owned(),
        _ if field.label() == Label::Repeated => "repeated ".to_owned(),
        Some(index) => format!("oneof {} ", oneofs[index as usize].name()),
        None => String::new(),
    };
    let type_name = match &field.type_name {
        Some(name) => short_name(name).to_owned(),
        None => field.r#type().as_str_name().trim_start_matches("TYPE_").to_lowercase(),
    };
    format!("{scope}{} = {}: {label}{type_name}", field.name(), field.number())
}

fn describe_rpc(service: &str, rpc: &MethodDescriptorProto) -> String {
    let side = |is_stream, message| {
        format!("{}{}", if is_stream { "stream " } else { "" }, short_name(message))
    };
    let request = side(rpc.client_streaming(), rpc.input_type());
    let response = side(rpc.server_streaming(), rpc.output_type());
    format!("{service}.{}: {request} -> {response}", rpc.name())
}

fn short_name(name: &str) -> &str {
    name.trim_start_matches(".noetl.v1.")
}
