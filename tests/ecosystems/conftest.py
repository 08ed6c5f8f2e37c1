import functools


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow"):
        start_tensorflow()


@functools.cache
def start_tensorflow():
    """A second CPU device makes its device moves real."""
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
