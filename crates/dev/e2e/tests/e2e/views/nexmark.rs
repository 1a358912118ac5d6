//! The benchmark's Nexmark queries as views, on tables that also take deletes.

use std::fs;

use noetl_testkit::in_repository;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::pair::{Pair, for_postgres};

const AUCTIONS: u64 = 130;
const BIDS_PER_AUCTION: u64 = 15;

/// One person and auction a second, and bids on recent auctions. No two bids tie on time or price.
fn load(pair: &mut Pair, rng: &mut StdRng, ids: std::ops::Range<u64>) {
    let at = |millis: u64| {
        let (minute, second) = (millis / 60_000, millis / 1000 % 60);
        format!("2025-03-01 09:{minute:02}:{second:02}.{:03}", millis % 1000)
    };
    let (mut persons, mut auctions, mut bids) = (String::new(), String::new(), String::new());
    for id in ids {
        let (time, expires) = (at(id * 1000), at(id * 1000 + rng.random_range(500..9000)));
        let state = ["or", "id", "ca", "wa", "az"].choose(rng).unwrap();
        persons +=
            &format!("{id}|name {id}|{id}@example.com|0000|city {}|{state}|{time}|x\n", id % 7);
        let (seller, category) =
            (id.saturating_sub(rng.random_range(0..8)), rng.random_range(10..14));
        auctions += &format!("{id}|item {id}|fine|10|50|{time}|{expires}|{seller}|{category}|y\n");
        for number in id * BIDS_PER_AUCTION..(id + 1) * BIDS_PER_AUCTION {
            let (auction, bidder) =
                (id.saturating_sub(rng.random_range(0..5)), rng.random_range(0..9));
            let price = [0, 1, 30, 900].choose(rng).unwrap() * 5000 + number * 37 % 4999;
            let channel = ["Apple", "Google", "channel-3", "channel-4"].choose(rng).unwrap();
            let tail = ["", "&channel_id=77"].choose(rng).unwrap();
            let url = format!("https://example.com/a{bidder}/b/c{id}/item.htm?query=1{tail}");
            let time = at(number * 1000 / BIDS_PER_AUCTION);
            bids += &format!("{auction}|{bidder}|{price}|{channel}|{url}|{time}|acc{number}\n");
        }
    }
    for (table, lines) in [("person", persons), ("auction", auctions), ("bid", bids)] {
        pair.copy(table, &lines);
    }
}

#[test]
fn every_query_agrees_with_postgres_after_inserts_and_deletes() {
    let (mut pair, mut rng) = (Pair::start(), StdRng::seed_from_u64(1));
    let schema = fs::read_to_string(in_repository("bench/nexmark/schema.sql")).unwrap();
    schema.trim().split_inclusive(';').for_each(|table| pair.both(table.trim()));
    load(&mut pair, &mut rng, 0..AUCTIONS / 2);

    let files: Vec<_> = fs::read_dir(in_repository("bench/nexmark/queries")).unwrap().collect();
    for file in &files {
        let path = file.as_ref().unwrap().path();
        let query = fs::read_to_string(&path).unwrap();
        pair.create_view(
            path.file_stem().unwrap().to_str().unwrap(),
            &query,
            &for_postgres(&query),
        );
    }
    pair.compare_views("after backfill");
    load(&mut pair, &mut rng, AUCTIONS / 2..AUCTIONS);
    let with_rows = pair.compare_views("after inserts");
    pair.both("DELETE FROM bid WHERE price % 3 = 0");
    pair.both("DELETE FROM auction WHERE id % 7 = 0");
    pair.both("DELETE FROM person WHERE id % 5 = 0");
    pair.compare_views("after deletes");
    pair.assert_agreed();
    assert_eq!(with_rows.len(), files.len(), "only these queries have rows: {with_rows:?}");
}
