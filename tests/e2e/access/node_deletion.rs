//! The deletion of a Node by its UID, against a real API server.

use kops_kube::{Client, Kubeconfig, Overrides};
use kops_lab::Lab;
use serde_json::json;
use tokio::runtime::Runtime;

#[test]
fn deleting_a_node_spares_a_later_one_with_the_same_name() {
    let (lab, runtime) = (Lab::builder().frozen(0).start(), Runtime::new().unwrap());
    let flags = Overrides { kubeconfig: Some(lab.kubeconfig()), ..Overrides::default() };
    let config = Kubeconfig::load(&flags).unwrap();
    let client = runtime.block_on(Client::from_kubeconfig(&config, None, &flags)).unwrap();
    let register = || {
        lab.post(
            "/api/v1/nodes",
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "reused"}}),
        );
        runtime.block_on(client.node(&"reused".into())).unwrap().unwrap()
    };

    let first = register();
    runtime.block_on(client.delete_node(&first)).unwrap();
    assert_eq!(lab.node("reused"), None);
    runtime.block_on(client.delete_node(&first)).expect("a Node that is gone is no error");

    let second = register();
    runtime.block_on(client.delete_node(&first)).expect("a later Node is no error");
    assert_eq!(lab.node("reused").unwrap()["metadata"]["uid"], second.uid);
}
