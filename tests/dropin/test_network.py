from tests.support.network import add_adapters


def test_the_operators_steps_leave_the_network_alone(node, operator):
    add_adapters(node.healthy(), 2)
    node.log("mlx5_core 0000:e1:00.0: poll_health:174:(pid 0): device's health compromised - reached miss count")
    outcome = operator.run("driver", GPUVALIDATE_EXPECT_PORTS=8, GPUVALIDATE_LOG_LEVEL="debug")
    assert outcome.status == 0, outcome
    assert "driver-ready" in operator.files()
    assert "/sys/class/infiniband/mlx5_1/board_id" not in outcome.log
    assert "firmware of adapter" not in outcome.log
