"""The package with a kernel's headers is named as the distribution names it, or not at all."""

import pytest

from gpuvalidate.advice.module_packages import headers_command
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root


@pytest.mark.parametrize(
    ("system", "kernel", "command"),
    [
        (("amzn", "2023", "fedora"), "6.1.112-124.190.amzn2023.x86_64", "dnf install kernel-devel-{}"),
        (("amzn", "2023", "fedora"), "6.12.40-63.114.amzn2023.x86_64", "dnf install kernel6.12-devel-{}"),
        (("amzn", "2", "rhel"), "5.10.228-219.884.amzn2.x86_64", "yum install kernel-devel-{}"),
        (("rocky", "9.4", "rhel"), "5.14.0-427.13.1.el9_4.x86_64", "dnf install kernel-devel-{}"),
        (("rocky", "9.4", "rhel"), "5.14.0-427.13.1.el9_4.aarch64+64k", ""),
        (("debian", "12"), "6.8.12-4-pve", ""),
    ],
)
def test_the_headers_of_a_kernel(node, system, kernel, command):
    node.os_release(*system)
    assert (headers_command(Root(str(node.root), Facts()), kernel) or "") == command.format(kernel)
