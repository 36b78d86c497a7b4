"""Keeps Serve's replicas off the addresses that Ray itself does not use."""

import ipaddress

import ray
from ray.serve._private import replica


def listen_on_node_address() -> None:
    """Call from a deployment's constructor. Just after it, Serve opens a gRPC port on every interface."""
    address = ipaddress.ip_address(ray.util.get_node_ip_address())
    host = f"[{address}]" if address.version == 6 else str(address)
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, where: add_port(server, where.replace("[::]", host))
