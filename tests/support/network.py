"""RDMA adapters for a simulated node, and the PCIe switches and limits around them."""

import os
import struct

from tests.support.node import H100

TOP = "/sys/devices/pci0000:00"
UVERBS_MINOR = 192


def point(node, link, target):
    node.link(link, os.path.relpath(target, os.path.dirname(link)))


def adapter(node, index, name="", layer="InfiniBand", address="", board="MT_0000000838", efa=False):
    """A working adapter, by default mlx5_N at 0000:eN:00.0. Returns its port's directory."""
    name, address = name or f"mlx5_{index}", address or f"0000:{0xE0 + index:02x}:00.0"
    device = node.pci_folder(address)
    home = f"{device}/infiniband/{name}"
    files = {"ports/1/state": "4: ACTIVE", "ports/1/phys_state": "5: LinkUp", "ports/1/link_layer": layer}
    if efa:
        node.pci(address, 0xEFA1, 0x020000, vendor=0x1D0F)
        node.bind(address, "efa")
        files |= {"ports/1/rate": "100 Gb/sec (4X EDR)", "ports/1/link_layer": "Unknown"}
        files |= {"ports/1/hw_counters/rx_drops": 0, "hw_counters/no_completion_cmds": 0}
    else:
        node.pci(address, 0x1021, 0x020700 if layer == "InfiniBand" else 0x020000, vendor=0x15B3)
        node.bind(address, "mlx5_core")
        files |= {
            "ports/1/rate": "400 Gb/sec (4X NDR)",
            "fw_ver": "28.41.1000",
            "board_id": board,
            "ports/1/sm_lid": "0x1",
        }
        counters = {"link_downed": 0, "link_error_recovery": 0, "symbol_error": 0, "port_rcv_errors": 14}
        counters |= {"local_link_integrity_errors": 0, "excessive_buffer_overrun_errors": 15}
        files |= {f"ports/1/counters/{counter}": count for counter, count in counters.items()}
        files["ports/1/hw_counters/rnr_nak_retry_err"] = 0
    for file, value in files.items():
        node.write(f"{home}/{file}", f"{value}\n")
    point(node, f"/sys/class/infiniband/{name}", home)
    point(node, f"{home}/device", device)
    _device_file(node, "infiniband_verbs", f"uverbs{index}", name, UVERBS_MINOR + index)
    if not efa:
        _device_file(node, "infiniband_mad", f"umad{index}", name, index)
    return f"/sys/class/infiniband/{name}/ports/1"


def _device_file(node, kind, file, name, minor):
    node.write(f"/sys/class/{kind}/{file}/ibdev", f"{name}\n")
    node.write(f"/sys/class/{kind}/{file}/dev", f"231:{minor}\n")
    node.mknod(f"/dev/infiniband/{file}", 231, minor)


def add_adapters(node, count=8, **options):
    """Give a healthy node sound adapters, peermem and an engine that may lock memory. Returns the ports."""
    node.load("nvidia_peermem", version=node.version)
    for limits in (node / "/proc").glob("[0-9]*"):
        memlock(node, limits.name, "unlimited")
    return [adapter(node, index, **options) for index in range(count)]


def port_down(node, port, physical="2: Polling"):
    for file, value in {"state": "1: DOWN", "phys_state": physical, "rate": "10 Gb/sec (4X SDR)"}.items():
        node.write(f"{port}/{file}", f"{value}\n")


def port_up(node, port):
    for file, value in {"phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)", "state": "4: ACTIVE"}.items():
        node.write(f"{port}/{file}", f"{value}\n")


def interface(node, adapter_name, name, **files):
    for file, value in ({"operstate": "up", "carrier": 1, "carrier_changes": 2} | files).items():
        node.write(f"/sys/class/infiniband/{adapter_name}/device/net/{name}/{file}", f"{value}\n")


def soft_roce(node):
    """A Soft-RoCE device, which is on no bus and names its interface in a file. Returns that interface's directory."""
    for file, value in {"parent": "veth0", "ports/1/state": "4: ACTIVE", "ports/1/link_layer": "Ethernet"}.items():
        node.write(f"/sys/class/infiniband/rxe0/{file}", f"{value}\n")
    for file, value in {"operstate": "up", "carrier": 1, "carrier_changes": 2}.items():
        node.write(f"/sys/class/net/veth0/{file}", f"{value}\n")
    return "/sys/class/net/veth0"


def memlock(node, process, soft, hard=None):
    rows = [("Limit", "Soft Limit", "Hard Limit", "Units"), ("Max locked memory", soft, hard or soft, "bytes")]
    node.write(f"/proc/{process}/limits", "".join("{:<26}{:<21}{:<21}{}\n".format(*row) for row in rows))


def behind_a_switch(node, addresses, control, root_port="0000:00:01.0", bus=1):
    """Show these devices under one switch, whose ports have this ACS control word. Returns those ports."""
    switch = f"{TOP}/{root_port}/0000:{bus:02x}:00.0"
    ports = [f"0000:{bus + 1:02x}:{slot:02x}.0" for slot in range(len(addresses))]
    for port, address in zip(ports, addresses, strict=True):
        node.pci(port, 0xC030, 0x060400, vendor=0x1000)
        config = bytearray(4096)
        struct.pack_into("<I", config, 0x100, 0x14810001)  # AER comes first, and leads to 0x148
        struct.pack_into("<IHH", config, 0x148, 0x0001000D, 0x001F, control)
        node.write(f"{node.pci_folder(port)}/config", bytes(config))
        point(node, f"{switch}/{port}/{address}", node.pci_folder(address))
        point(node, f"/sys/bus/pci/devices/{address}", f"{switch}/{port}/{address}")
    return ports


def in_an_nvlink_domain(node):
    """A healthy compute tray: its NVSwitches are elsewhere in the rack."""
    node.healthy(model=H100)
    node.nvml(fabric_state=3, fabric_cluster=1)
    node.register("238 nvidia-caps-imex-channels")
