"""Small files in the layouts of nvidia-smi -q, nvidia-smi -q -x and nvidia-bug-report.log. All are made up."""

import re
from pathlib import Path

REMAP_PENDING = (Path(__file__).parents[1] / "inputs/samples/gpu-7.txt").read_text()
UUID = "GPU-c0ffee00-0000-4000-8000-000000000000"
SOUND = REMAP_PENDING.replace(": Yes", ": No")
HEADER, _GPU = re.split(r"(?m)^(?=GPU 0)", SOUND)

SOUND_XML = f"""<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
<driver_version>550.90.12</driver_version><cuda_version>12.4</cuda_version><attached_gpus>1</attached_gpus>
<gpu id="00000000:1A:00.0">
<product_name>NVIDIA A10</product_name><persistence_mode>Enabled</persistence_mode>
<mig_mode><current_mig>N/A</current_mig><pending_mig>N/A</pending_mig></mig_mode>
<mig_devices>None</mig_devices>
<uuid>{UUID}</uuid>
<gpu_virtualization_mode><virtualization_mode>None</virtualization_mode></gpu_virtualization_mode>
<gpu_reset_status><reset_required>No</reset_required>
<drain_and_reset_recommended>N/A</drain_and_reset_recommended></gpu_reset_status>
<pci><pci_device_id>223610DE</pci_device_id><pci_gpu_link_info>
<pcie_gen><max_link_gen>4</max_link_gen><current_link_gen>1</current_link_gen></pcie_gen>
<link_widths><max_link_width>16x</max_link_width><current_link_width>16x</current_link_width></link_widths>
</pci_gpu_link_info></pci>
<performance_state>P8</performance_state>
<clocks_throttle_reasons>
<clocks_throttle_reason_gpu_idle>Active</clocks_throttle_reason_gpu_idle>
<clocks_throttle_reason_hw_slowdown>Not Active</clocks_throttle_reason_hw_slowdown>
</clocks_throttle_reasons>
<fb_memory_usage><total>23028 MiB</total><used>4 MiB</used></fb_memory_usage>
<compute_mode>Default</compute_mode>
<ecc_errors>
<volatile><sram_uncorrectable>0</sram_uncorrectable><dram_uncorrectable>0</dram_uncorrectable>
<dram_correctable>12</dram_correctable></volatile>
<aggregate><dram_uncorrectable>3</dram_uncorrectable><sram_threshold_exceeded>No</sram_threshold_exceeded></aggregate>
</ecc_errors>
<retired_pages>N/A</retired_pages>
<remapped_rows><remapped_row_unc>2</remapped_row_unc><remapped_row_pending>No</remapped_row_pending>
<remapped_row_failure>No</remapped_row_failure></remapped_rows>
<temperature><gpu_temp>33 C</gpu_temp></temperature>
<fabric><state>N/A</state><status>N/A</status></fabric>
<processes></processes>
</gpu>
</nvidia_smi_log>
"""


def smi_text(gpus=1, attached=None):
    """Sound GPUs at 1a:00.0, 1b:00.0 and so on."""
    blocks = [_GPU.replace(":1A:", f":{0x1A + n:X}:").replace(UUID, f"{UUID[:-1]}{n}") for n in range(gpus)]
    return HEADER.replace(": 1\n", f": {attached or gpus}\n") + "".join(blocks)


def with_section(text, title, *lines):
    """The text with these lines as its first GPU's section of that title. One line alone is the section's value."""
    section = "".join(f"\n        {line}" for line in lines)
    if len(lines) == 1 and " : " not in lines[0]:
        section = f"  : {lines[0]}"
    text = re.sub(rf"(?m)^    {title}(  +:.*)?\n(     .*\n)*", "", text, count=1)
    return text.replace("    Persistence Mode", f"    {title}{section}\n    Persistence Mode", 1)


LISTING = "*** ls: -r--r--r-- 1 root root 0 2025-06-01 12:00:00.000000000 +0000"
LOADED = "[    4.000000] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.12  Tue Aug 27 2024\n"
VERSION = "*** /proc/driver/nvidia/./version"
INFORMATION = "*** /proc/driver/nvidia/./gpus/0000:1a:00.0/information"
VERBOSE_LSPCI, SMI = '/usr/bin/lspci -d "10de:*" -v -xxx', "/usr/bin/nvidia-smi --query"
SECTIONS = {
    "*** /etc/issue": "Ubuntu 22.04.3 LTS \\n \\l\n",
    VERBOSE_LSPCI: "1a:00.0 3D controller: NVIDIA Corporation GA102GL [A10] (rev a1)\n"
    "\tMemory at fa000000 (32-bit, non-prefetchable) [size=16M]\n"
    "\tMemory at 38000000000 (64-bit, prefetchable) [size=32G]\n"
    "\tKernel driver in use: nvidia\n"
    "00: de 10 36 22 07 05 10 00 a1 00 02 03 00 00 00 00\n",
    "/usr/bin/lspci -nn": "00:00.0 Host bridge [0600]: Intel Corporation Device [8086:09a2]\n"
    "1a:00.0 3D controller [0302]: NVIDIA Corporation GA102GL [A10] [10de:2236] (rev a1)\n",
    "Scanning kernel log files for NVIDIA kernel messages:": "  /var/log/kern.log:\n"
    "May  2 09:00:00 gpu-7 kernel: [ 900.000000] NVRM: API mismatch: the client has the version 550.90.12, but\n"
    "  journalctl -b -1:\n"
    "May 30 09:00:00 gpu-7 kernel: NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.\n",
    "dmesg:": "[    0.000000] Command line: rd.iscsi.password=hunter2 modprobe.blacklist=nouveau\n" + LOADED,
    "*** /proc/cmdline": "root=/dev/vda1 rd.iscsi.password=hunter2\n",
    "*** /proc/modules": "nvidia_uvm 100 0 - Live 0x0 (POE)\nnvidia 200 1 nvidia_uvm, Live 0x0 (POE)\n",
    "*** /proc/iomem": "00000000-00000fff : Reserved\n",
    VERSION: "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.12  Tue Aug 27 2024\n",
    INFORMATION: f"Model: \t\t NVIDIA A10\nGPU UUID: \t {UUID}\nDevice Minor: \t 0\n",
    SMI: f"{SOUND}\n/usr/bin/nvidia-smi --query --unit\n\n=====NVSMI LOG=====\n\nAttached Units : 0\n",
}
NO_MODULE = {
    "*** /proc/modules": "ext4 100 1 - Live 0x0\n",
    VERSION: None,
    f"{VERSION} does not exist": "",
    INFORMATION: None,
    "dmesg:": "[    0.000000] Linux version 6.1.0\n",
    VERBOSE_LSPCI: SECTIONS[VERBOSE_LSPCI].replace("\tKernel driver in use: nvidia\n", ""),
    SMI: "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. Make sure that it runs.\n",
}


def bug_report(changes=None):
    """A sound node's report as bytes. `changes` gives other text for a section, by its title; None removes it."""
    parts = [
        "Start of NVIDIA bug report log file.  Please include this file.\n\nDate: dim. 1 juin 2025 \udce9\n"
        "uname: Linux gpu-7 6.1.0-28-amd64 #1 SMP x86_64 GNU/Linux\n"
    ]
    sections = SECTIONS | (changes or {})
    sections[SMI] = sections.pop(SMI)  # as in a real report, it comes after the files
    for title, text in sections.items():
        if text and title.startswith("***"):
            parts.append(f"{title}\n{LISTING} {title[4:]}\n{text}")
        elif text is not None:
            parts.append(f"{title}\n\n{text}")
    parts.append("End of NVIDIA bug report log file.\n")
    return "\n".join(f"{'_' * 44}\n\n{part}" for part in parts).encode(errors="surrogateescape")
