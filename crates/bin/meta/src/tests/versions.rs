//! Processes of other releases.

use noetl_core::ErrorKind;
use prost::Message;

use super::*;
use crate::{
    raft::decode,
    state::{Image, Proposal},
};

/// A field that no message has.
const UNKNOWN_FIELD: &[u8] = &[0xF8, 0x07, 1];

#[test]
fn what_a_newer_release_wrote_is_refused_and_not_read_in_part() {
    use base64::{Engine, prelude::BASE64_STANDARD};
    let entry = |bytes: &[u8]| {
        decode::<Proposal>(format!("{:?}", BASE64_STANDARD.encode(bytes)).as_bytes())
    };
    let known = Proposal { tenure: 7, ..Proposal::default() }.encode_to_vec();
    assert_eq!(entry(&known).unwrap().tenure, 7);
    assert!(
        entry(&[&known, UNKNOWN_FIELD].concat()).unwrap_err().message().contains("newer NoETL")
    );

    let state = [&State::default().encode_to_vec(), UNKNOWN_FIELD].concat();
    let image = Image { format_version: 2, crc32: crc32fast::hash(&state), state: state.into() };
    assert!(
        State::from_image(&image.encode_to_vec()).unwrap_err().message().contains("newer NoETL")
    );
}

#[tokio::test]
async fn a_process_that_advertises_no_version_can_read_but_not_join_merge_or_replace_a_newer_plan()
{
    let single = Single::open(TempDir::new().unwrap(), |options| {
        options.security = Security::from_settings(&options.settings).unwrap();
    })
    .await;
    let put = vec![Pipeline { format_version: PLAN_FORMAT_VERSION, ..playbook_pipeline() }];
    single.client.apply(ApplyRequest { put, ..Default::default() }).await.unwrap();
    let address = format!("http://{}", single.meta.address());
    let channel = tonic::transport::Endpoint::from_shared(address).unwrap().connect_lazy();

    let mut catalog = catalog_client::CatalogClient::new(channel.clone());
    let put = catalog.list_pipelines(ListPipelinesRequest {}).await.unwrap().into_inner().pipelines;
    let (mut cluster, mut compaction) = (
        cluster_client::ClusterClient::new(channel.clone()),
        compaction_client::CompactionClient::new(channel),
    );
    for refusal in [
        catalog.apply(ApplyRequest { put, ..Default::default() }).await.unwrap_err(),
        cluster.register(RegisterRequest::default()).await.unwrap_err(),
        compaction.lease_task(LeaseTaskRequest::default()).await.unwrap_err(),
    ] {
        let refusal = noetl_core::Error::from(refusal);
        assert!(
            refusal.kind() == ErrorKind::Failed && refusal.message().contains("0.1.0"),
            "{refusal}"
        );
    }
}
