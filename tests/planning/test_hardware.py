import pytest

from jaxrl.errors import UserError
from jaxrl.planning.hardware import Hardware
from jaxrl.telemetry.chips import CHIPS


@pytest.mark.parametrize(
    ("name", "devices", "topology"),
    [
        ("v6e-16", 16, "4x4"),
        ("V5litepod-8", 8, "2x4"),
        ("v4-8", 4, "2x2x1"),
        ("v5p-64", 32, "2x4x4"),
        ("v5p-256", 128, "4x4x8"),
        ("v5p-12288", 6144, "16x16x24"),
        ("3xv5p-128", 192, "4x4x4"),
    ],
)
def test_tpu_names_give_the_shapes_in_googles_tables(name, devices, topology):
    hardware = Hardware.named(name)
    assert (hardware.platform, hardware.devices, hardware.topology) == ("tpu", devices, topology)
    assert Hardware.named(hardware.name) == hardware


@pytest.mark.parametrize(
    ("name", "devices", "gbps"),
    [
        # One way, a link carries 45 GB/s on v4 and v5e, and 90 on v5p and v6e. A ring uses two, and a line one.
        ("v5e-16", 16, 45 + 45),
        ("v5e-128", 128, 45 + 90),
        ("v6e-256", 256, 180 + 180),
        ("v6e-256", 16, 180),
        ("v6e-256", 2, 90),
        ("v4-8", 4, 45 + 45),
        ("v5p-64", 32, 3 * 90),
        ("v5p-128", 64, 3 * 180),
        ("2xv5p-64", 64, 3 * 90),
        ("v5p-384", 192, 3 * 180),
        ("h100-8", 2, 450),
    ],
)
def test_a_collective_gets_only_the_links_that_the_slice_has(name, devices, gbps):
    hardware = Hardware.named(name)
    assert CHIPS[hardware.chip].link_gbps * hardware.link_share(devices) == pytest.approx(gbps)


def test_gpu_and_cpu_names():
    found = [Hardware.named(name) for name in ("h100", "H200-16", "a100-40gb-8", "a100-80gb-4", "cpu")]
    assert [hardware.name for hardware in found] == ["h100-1", "h200-16", "a100-40gb-8", "a100-4", "cpu"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v9-8", "Unknown hardware"),
        ("h100-0", "Unknown hardware"),
        ("", "Unknown hardware"),
        ("v6e-12", "v6e-8, v6e-16"),
        ("v6e", "not a size"),
        ("v5p-9", "v5p-8, v5p-16"),
        ("2xh100-8", "h100-16"),
    ],
)
def test_bad_names_are_refused(name, message):
    with pytest.raises(UserError, match=message):
        Hardware.named(name)
