//! The listing against moto, an AWS that we did not write.

use kops_lab::{Lab, Moto};
use serde_json::{Value, json};

use crate::{
    access::account::{Account, CLUSTER},
    plugin::Launch,
};

const ZONE: &str = "us-east-1a";

/// Makes a call whose parameters are `name=value` pairs, and gives the text of the element `wanted`.
fn make(moto: &Moto, action: &str, pairs: &str, wanted: &str) -> String {
    let params: Vec<_> = pairs.split_whitespace().map(|word| word.split_once('=').unwrap()).collect();
    Moto::element(&moto.call(action, &params), wanted).to_owned()
}

/// Builds a cluster, and gives the type and id of each resource that a listing should show.
fn build(moto: &Moto, cluster: &str) -> Vec<(&'static str, String)> {
    let ec2 = |action: &str, pairs: &str, wanted: &str| make(moto, &format!("ec2:{action}"), pairs, wanted);
    let tag = |id: &str, key: &str, value: &str| {
        moto.call("ec2:CreateTags", &[("ResourceId.1", id), ("Tag.1.Key", key), ("Tag.1.Value", value)])
    };
    let short = cluster.replace('.', "-");
    let vpc = ec2("CreateVpc", "CidrBlock=10.0.0.0/16", "vpcId");
    let subnet = ec2(
        "CreateSubnet",
        &format!("VpcId={vpc} CidrBlock=10.0.1.0/24 AvailabilityZone={ZONE}"),
        "subnetId",
    );
    let group = ec2(
        "CreateSecurityGroup",
        &format!("VpcId={vpc} GroupName={short} GroupDescription=nodes"),
        "groupId",
    );
    let rule = "IpPermissions.1.IpProtocol=tcp IpPermissions.1.FromPort=22 IpPermissions.1.ToPort=22 IpPermissions.1.IpRanges.1.CidrIp=10.0.0.0/8";
    ec2("AuthorizeSecurityGroupIngress", &format!("GroupId={group} {rule}"), "requestId");
    tag(&group, &format!("kubernetes.io/cluster/{cluster}"), "owned");
    let interface = ec2("CreateNetworkInterface", &format!("SubnetId={subnet}"), "networkInterfaceId");
    let egress =
        ec2("CreateEgressOnlyInternetGateway", &format!("VpcId={vpc}"), "egressOnlyInternetGatewayId");

    // These three have no tags: the VPC and the route lead to them.
    let gateway = ec2("CreateInternetGateway", "", "internetGatewayId");
    ec2("AttachInternetGateway", &format!("InternetGatewayId={gateway} VpcId={vpc}"), "requestId");
    let table = ec2("CreateRouteTable", &format!("VpcId={vpc}"), "routeTableId");
    let nat = ec2("CreateNatGateway", &format!("SubnetId={subnet} ConnectivityType=private"), "natGatewayId");
    ec2(
        "CreateRoute",
        &format!("RouteTableId={table} DestinationCidrBlock=0.0.0.0/0 NatGatewayId={nat}"),
        "requestId",
    );

    let image = ec2("DescribeImages", "Filter.1.Name=owner-id Filter.1.Value.1=099720109477", "imageId");
    let network = format!(
        "NetworkInterface.1.DeviceIndex=0 NetworkInterface.1.SubnetId={subnet} NetworkInterface.1.AssociatePublicIpAddress=true"
    );
    let instance =
        ec2("RunInstances", &format!("ImageId={image} MinCount=1 MaxCount=1 {network}"), "instanceId");
    for role in ["master", "control-plane"] {
        tag(&instance, &format!("k8s.io/role/{role}"), "1");
    }
    for id in [&vpc, &subnet, &interface, &egress, &instance] {
        tag(id, "KubernetesCluster", cluster);
    }

    let elb = |action: &str, pairs: &str, wanted: &str| {
        let pairs = format!("{pairs} Tags.member.1.Key=KubernetesCluster Tags.member.1.Value={cluster}");
        make(moto, &format!("elasticloadbalancing:{action}"), &pairs, wanted)
    };
    let listener = "Listeners.member.1.Protocol=TCP Listeners.member.1.LoadBalancerPort=22 Listeners.member.1.InstancePort=22";
    elb(
        "CreateLoadBalancer",
        &format!("Version=2012-06-01 LoadBalancerName={short} Subnets.member.1={subnet} {listener}"),
        "DNSName",
    );
    let balancer = elb(
        "CreateLoadBalancer",
        &format!("Version=2015-12-01 Name=api-{short} Type=network Subnets.member.1={subnet}"),
        "LoadBalancerArn",
    );
    let targets = elb(
        "CreateTargetGroup",
        &format!("Version=2015-12-01 Name={short} Protocol=TCP Port=443 VpcId={vpc}"),
        "TargetGroupArn",
    );
    vec![
        ("egress-only-internet-gateway", egress),
        ("instance", instance),
        ("internet-gateway", gateway),
        ("load-balancer", balancer),
        ("load-balancer", short),
        ("nat-gateway", nat),
        ("network-interface", interface),
        ("route-table", table),
        ("security-group", group),
        ("subnet", subnet),
        ("target-group", targets),
        ("vpc", vpc),
    ]
}

#[test]
fn the_listing_has_each_of_kops_types_in_order_and_nothing_of_another_cluster() {
    let (moto, account) = (Moto::start(&[]), Account::new());
    build(&moto, "other.test");
    let expected = build(&moto, CLUSTER);
    let mut command = account.kubectl("kops-toolbox dump -o json --strict");
    command.env_remove("KOPS_STATE_STORE").env("AWS_ENDPOINT_URL", moto.url()).env("AWS_REGION", Lab::REGION);

    let listing = command.run().exits(0).json();

    let resources = listing["resources"].as_array().unwrap();
    let found: Vec<_> = resources
        .iter()
        .map(|it| (it["type"].as_str().unwrap(), it["id"].as_str().unwrap().to_owned()))
        .collect();
    assert_eq!(found, expected);
    let of = |kind: &str| -> &Value { resources.iter().find(|it| it["type"] == kind).unwrap() };
    assert_eq!(listing["vpc"], json!({"id": of("vpc")["id"]}));
    assert_eq!(listing["subnets"], json!([{"id": of("subnet")["id"], "zone": ZONE}]));
    let dns_name = of("load-balancer")["raw"]["DNSName"].as_str().unwrap();
    assert_eq!(listing["loadBalancers"], json!([{"name": "api-shop-example-test", "dnsName": dns_name}]));
    let (name, address) = (&of("instance")["id"], of("instance")["raw"]["PublicIpAddress"].as_str().unwrap());
    let instance =
        json!({"name": name, "publicAddresses": [address], "roles": ["control-plane"], "sshUser": "ubuntu"});
    assert_eq!(listing["instances"], json!([instance]));
    let rule =
        json!({"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "10.0.0.0/8"}]});
    assert_eq!(of("security-group")["raw"]["IpPermissions"], json!([rule]));
    assert_eq!(of("vpc")["raw"]["IsDefault"], false);
    assert_eq!(of("vpc")["raw"]["Tags"], json!([{"Key": "KubernetesCluster", "Value": CLUSTER}]));
}
