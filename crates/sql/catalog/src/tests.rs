use noetl_pb::{node::Op, *};

use crate::{Catalog, Edit, Name, PUBLIC};

/// What meta would hold.
#[derive(Default)]
struct Stored {
    catalog: Catalog,
    pipelines: Vec<Pipeline>,
}

impl Stored {
    fn edit<T>(&mut self, change: impl FnOnce(&mut Edit<'_>) -> T) -> T {
        let mut edit = Edit::new(&self.catalog, &self.pipelines, 9);
        let outcome = change(&mut edit);
        let CatalogChange { put, drop, plans, .. } = edit.finish();
        let plans = plans.unwrap();
        drop.into_iter().for_each(|id| self.catalog.remove(id));
        for object in put {
            self.catalog.last_id = self.catalog.last_id.max(object.id);
            self.catalog.insert(object);
        }
        self.pipelines.retain(|old| {
            !plans.drop.contains(&old.id) && plans.put.iter().all(|new| new.id != old.id)
        });
        self.pipelines.extend(plans.put);
        outcome
    }

    fn object(&self, schema: &str, name: &str) -> &CatalogObject {
        self.catalog.in_schema(schema, name).unwrap()
    }

    fn steps(&self) -> Vec<&str> {
        let mut names: Vec<_> =
            self.pipelines.iter().flat_map(|p| &p.steps).map(|step| step.name.as_str()).collect();
        names.sort_unstable();
        names
    }
}

fn relation(name: &str, node: u64, columns: &[&str], op: Op) -> Step {
    let columns = columns.iter().map(|name| Column::new(*name, "bigint")).collect();
    let layout = Some(Layout { columns, ..Default::default() });
    let kind = if matches!(op, Op::Table(_)) { StepKind::Table } else { StepKind::View };
    Step {
        name: name.into(),
        kind: kind.into(),
        nodes: vec![Node { id: node, op: Some(op), ..Default::default() }],
        relation: Some(Relation { node, layout, ..Default::default() }),
        ..Default::default()
    }
}

fn table(name: &str, node: u64, columns: &[&str]) -> Step {
    relation(name, node, columns, Op::Table(Table::default()))
}

fn playbook(id: u64, name: &str, steps: Vec<Step>) -> Pipeline {
    Pipeline { id, name: name.into(), steps, is_playbook: true, ..Default::default() }
}

/// `shop.orders`, read through a tap by `totals`, which `best` reads.
fn shop() -> Stored {
    let mut stored = Stored::default();
    stored.edit(|edit| {
        edit.put_playbook(playbook(1, "shop", vec![table("orders", 10, &["id", "n"])])).unwrap();
        let tap = Step {
            name: "tap".into(),
            kind: StepKind::Tap.into(),
            upstream: vec!["orders".into()],
            sink: Some(SinkFeed { node: 11, ..Default::default() }),
            ..Default::default()
        };
        edit.add_tap(1, tap).unwrap();
        let follow = Op::Follow(Follow { pipeline: 1, log_node: 11, ..Follow::default() });
        edit.create(relation("totals", 12, &["n"], follow), "ada").unwrap();
        let best = relation("best", 13, &["n"], Op::Backfill(Backfill::default()));
        edit.create(Step { upstream: vec!["totals".into()], ..best }, "grace").unwrap();
    });
    stored
}

#[test]
fn objects_have_owners_dependencies_and_states() {
    let stored = shop();
    let [orders, totals, best] = [("shop", "orders"), (PUBLIC, "totals"), (PUBLIC, "best")]
        .map(|(schema, name)| stored.object(schema, name));
    assert_eq!([&orders.owner, &totals.owner, &best.owner], ["noetl", "ada", "grace"]);
    assert_eq!((&totals.depends_on, &best.depends_on), (&vec![orders.id], &vec![totals.id]));
    assert_eq!((orders.state(), best.state()), (ObjectState::Live, ObjectState::Creating));
}

#[test]
fn an_edit_keeps_the_ids_of_objects_and_columns_and_uses_none_twice() {
    let mut stored = Stored::default();
    let mut ids_after = |node, columns: &[&str]| {
        let shop = playbook(1, "shop", vec![table("orders", node, columns)]);
        stored.edit(|edit| edit.put_playbook(shop)).unwrap();
        let orders = stored.object("shop", "orders");
        (orders.id, orders.columns.iter().map(|column| column.id).collect::<Vec<_>>())
    };
    assert_eq!(ids_after(10, &["a", "b"]), (2, vec![1, 2]));
    assert_eq!(ids_after(20, &["c", "a"]), (2, vec![3, 1]));
    assert_eq!(ids_after(30, &["b", "a"]), (2, vec![4, 1]));
}

#[test]
fn a_bare_name_follows_the_search_path_then_public_then_the_one_playbook() {
    let mut stored = shop();
    let schema_of = |stored: &Stored, path: &[&str]| {
        let path: Vec<_> = path.iter().map(|schema| schema.to_string()).collect();
        let found = stored.catalog.relation(Name { schema: None, relation: "orders" }, &path);
        found.map(|object| object.schema.clone()).unwrap_or_else(|error| error.to_string())
    };
    assert_eq!(schema_of(&stored, &[]), "shop");
    let other = playbook(2, "other", vec![table("orders", 20, &["id"])]);
    stored.edit(|edit| edit.put_playbook(other)).unwrap();
    assert!(schema_of(&stored, &[]).ends_with("write shop.orders or other.orders"));
    stored.edit(|edit| edit.create(table("orders", 30, &["id"]), "ada")).unwrap();
    assert_eq!([schema_of(&stored, &[]), schema_of(&stored, &["x", "other"])], [PUBLIC, "other"]);
}

#[test]
fn what_a_view_reads_goes_only_with_that_view() {
    let mut stored = shop();
    let schema = stored.catalog.schema("shop").unwrap().id;
    let refused = stored.edit(|edit| edit.drop(&[schema], false)).unwrap_err();
    assert!(refused.message().contains("used by the materialized view \"totals\""), "{refused}");
    let rebuilt = playbook(1, "shop", vec![table("orders", 20, &["id"])]);
    let refused = stored.edit(|edit| edit.put_playbook(rebuilt)).unwrap_err();
    assert!(refused.message().contains("view \"totals\" relies on it"), "{refused}");

    stored.edit(|edit| edit.drop(&[schema], true)).unwrap();
    assert_eq!(stored.catalog.objects().map(|o| o.name.as_str()).collect::<Vec<_>>(), [PUBLIC]);
    assert!(stored.steps().is_empty());
}

#[test]
fn a_failed_view_leaves_the_plan_with_its_taps_and_readers_and_keeps_its_name() {
    let mut stored = shop();
    let shop = stored.pipelines.iter().find(|pipeline| pipeline.id == 1).unwrap().clone();
    let failure = ObjectFailure { message: "boom".into(), ..Default::default() };
    stored.edit(|edit| edit.isolate(&shop, shop.step("tap").unwrap(), &failure));
    assert_eq!(stored.steps(), ["orders"]);
    let refused = crate::check_readable(stored.object(PUBLIC, "best")).unwrap_err();
    assert!(refused.message().contains("\"totals\", which failed: boom"), "{refused}");

    stored.edit(|edit| edit.create(table("other", 40, &["id"]), "ada")).unwrap();
    let taken = stored.edit(|edit| edit.create(table("totals", 50, &["id"]), "ada"));
    assert_eq!(taken.unwrap_err().sqlstate(), Some("42P07"));
    let both = ["totals", "best"].map(|name| stored.object(PUBLIC, name).id);
    stored.edit(|edit| edit.drop(&both, false)).unwrap();
    assert!(stored.catalog.in_schema(PUBLIC, "totals").is_none());
}

#[test]
fn a_view_whose_playbook_is_gone_fails() {
    let mut stored = shop();
    stored.pipelines.retain(|pipeline| pipeline.name == PUBLIC);
    stored.edit(|edit| {
        edit.lower_all();
        edit.fail_disconnected_views();
    });
    assert!(stored.catalog.schema("shop").is_none());
    assert_eq!(stored.object(PUBLIC, "totals").state(), ObjectState::Failed);
}
