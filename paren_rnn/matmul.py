"""The cell's matrix product, arranged for XLA's speed. A reader may skip this file.

The proof knows these functions by their source. After an edit there is no proof.
"""

from collections.abc import Callable

import tensorflow as tf


def product(kernel: tf.Tensor, x: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """Return x @ kernel + bias, for an x that has its strings in columns: (features, batch)."""
    kernel = tf.convert_to_tensor(kernel)
    x = tf.convert_to_tensor(x)
    if bias is None:
        bias = tf.zeros(kernel.shape[1], kernel.dtype)
    bias = tf.convert_to_tensor(bias)
    if tf.executing_eagerly():
        result, _ = compute_product(kernel, x, bias)  # The automatic gradient is fast enough here.
        return result
    traced = compute_product_in_graph.get_concrete_function(kernel, x, bias)
    return traced(kernel, x, bias)


def compute_product(kernel: tf.Tensor, x: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """XLA is slow where a product transposes its left operand, as the automatic gradient does."""
    # The bias is the weight of one more input, which is always 1.
    weights = tf.concat([tf.transpose(kernel), bias[:, None]], axis=1)
    inputs = tf.concat([x, tf.ones_like(x[:1])], axis=0)

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        weights_gradient = tf.matmul(inputs, upstream, transpose_b=True)
        kernel_gradient = weights_gradient[:-1]
        bias_gradient = weights_gradient[-1]
        return kernel_gradient, kernel @ upstream, bias_gradient

    return weights @ inputs, compute_gradients


@tf.function(autograph=False)
@tf.custom_gradient
def compute_product_in_graph(
    kernel: tf.Tensor, x: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, Callable]:
    """TensorFlow never frees a graph that defines a gradient, so all models share this one."""
    return compute_product(kernel, x, bias)
