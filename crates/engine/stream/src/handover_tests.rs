//! Which operators go on from one generation to the next.

use async_trait::async_trait;
use noetl_core::{Error, Result};
use noetl_pb::{node::Op, *};
use noetl_state::PipelineState;
use parking_lot::Mutex;

use crate::{
    Dataflow, DataflowOptions, Frontier, Handover, MemoryBudget, Operator, OperatorContext, Output,
};

/// At each barrier, reports its node's id and how many barriers it has seen, as a row error.
struct Counter {
    context: OperatorContext,
    barriers: u32,
}

#[async_trait]
impl Operator for Counter {
    async fn barrier(&mut self, _: &Barrier, _: &mut Frontier, _: &mut dyn Output) -> Result<()> {
        self.barriers += 1;
        let OperatorContext { node, signals, .. } = &self.context;
        signals.row_error(node, &Error::failed(node.id), &self.barriers.to_string());
        Ok(())
    }
}

fn node(id: u64, step: &str, inputs: Vec<Input>) -> Node {
    let op = Some(Op::Union(Union {}));
    Node { id, step: step.into(), single: inputs.is_empty(), inputs, op, ..Node::default() }
}

/// Runs a generation that has one barrier. Gives `node:step:barriers seen` for each node.
async fn generation(nodes: &[Node], vnodes: [&[u32]; 2], operators: &Mutex<Handover>) -> String {
    let steps = vec![Step { nodes: nodes.to_vec(), ..Step::default() }];
    let slots = vnodes.map(|vnodes| Slot { vnodes: vnodes.to_vec(), ..Slot::default() }).to_vec();
    let options = DataflowOptions {
        pipeline: &Pipeline { steps, ..Pipeline::default() },
        placement: &Placement { generation: 1, slots },
        worker: 0,
        vnode_count: 3,
        state: PipelineState::in_memory(),
        memory: MemoryBudget::default(),
        view_time_limit: None,
        runtime: &tokio::runtime::Handle::current(),
        build_operator: &|context| Ok(Box::new(Counter { context: context.clone(), barriers: 0 })),
    };
    let (dataflow, _) = Dataflow::start(&options, std::mem::take(&mut operators.lock())).unwrap();
    let report = dataflow.pass_barrier(Barrier { last: true, ..Barrier::default() }).await.unwrap();
    *operators.lock() = dataflow.hand_over();
    let mut seen: Vec<_> =
        report.errors.iter().map(|e| format!("{}:{}:{}", e.message, e.step, e.row)).collect();
    seen.sort();
    seen.dedup();
    seen.join(" ")
}

#[tokio::test]
async fn an_operator_goes_on_while_its_node_and_its_vnodes_are_the_same() {
    let operators = Mutex::default();
    let (even, uneven): ([&[u32]; 2], [&[u32]; 2]) = ([&[0, 1], &[2]], [&[0], &[1, 2]]);
    let hashed = |input| vec![Input::hashed(input, vec![0])];
    let mut nodes = vec![node(1, "a", vec![]), node(2, "b", vec![]), node(3, "c", hashed(1))];
    assert_eq!(generation(&nodes, even, &operators).await, "1:a:1 2:b:1 3:c:1");

    nodes.push(node(4, "d", vec![Input::local(3)]));
    assert_eq!(generation(&nodes, even, &operators).await, "1:a:2 2:b:2 3:c:2 4:d:1");
    nodes[2] = node(3, "renamed", hashed(2));
    assert_eq!(generation(&nodes, even, &operators).await, "1:a:3 2:b:3 3:renamed:3 4:d:2");
    assert_eq!(generation(&nodes, uneven, &operators).await, "1:a:4 2:b:4 3:renamed:1 4:d:1");

    // Node 3 is unchanged, but its input has other columns.
    nodes[0].op = Some(Op::Now(Now {}));
    nodes[1].columns.push(Column::new("n", "bigint"));
    assert_eq!(generation(&nodes, uneven, &operators).await, "1:a:1 2:b:1 3:renamed:1 4:d:2");
    nodes[3].continue_on_error = true;
    operators.lock().discard(1);
    assert_eq!(generation(&nodes, uneven, &operators).await, "1:a:1 2:b:2 3:renamed:2 4:d:1");
}
