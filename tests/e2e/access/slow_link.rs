//! A large cluster over a slow link.

use kops_lab::Object;

use super::account::Account;
use crate::plugin::Launch;

/// Previews 500 instances with the VPC CNI's addresses, 13 MB of XML, and gives the size of each page asked for.
fn preview_at(bytes_per_second: usize) -> Vec<String> {
    let account = Account::new();
    account.add_group("large", 498);
    account
        .aws
        .with(|world| (world.bulky_instances, world.bytes_per_second) = (true, Some(bytes_per_second)));
    let plan = account.preview("").run().exits(0).json();
    assert_eq!(plan["groups"].each().flat_map(|group| group["instances"].each()).count(), 500);
    let listings = account.take_calls().into_iter().filter(|call| call.action == "DescribeInstances");
    listings.map(|call| call.params["MaxResults"].clone()).collect()
}

#[test]
fn five_hundred_instances_are_listed_over_two_megabits_a_second() {
    assert_eq!(preview_at(250_000), ["400", "400"]);
}

/// At this speed even the compressed first page takes longer than the timeout for a silent server.
#[test]
fn an_answer_that_keeps_arriving_is_never_given_up() {
    assert_eq!(preview_at(50_000), ["400", "400"]);
}
