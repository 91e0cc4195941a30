"""Write the small broken models that the README and the docs repair into the current folder."""

import numpy as np
import onnx

random = np.random.default_rng(0)


def weights(*shape: int) -> np.ndarray:
    return random.normal(0, 0.3, shape).astype(np.float32)


def save(name: str, text: str, **constants: object) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {name} {text}')
    for key, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), key))
    onnx.save(model, f"{name}.onnx")


def main() -> None:
    # Declared dynamic, but its Reshapes and its causal mask hold the traced 2 x 12.
    save(
        "attention",
        """(float[batch,seq,16] x) => (float[batch,seq,16] y) {
            [project] p = MatMul(x, w)
            [split_heads] h = Reshape(p, heads)
            q = Transpose<perm=[0,2,1,3]>(h)
            k = Transpose<perm=[0,2,3,1]>(h)
            scores = MatMul(q, k)
            [mask] masked = Add(scores, causal)
            shares = Softmax(masked)
            mixed = MatMul(shares, q)
            t = Transpose<perm=[0,2,1,3]>(mixed)
            [merge_heads] y = Reshape(t, merged)
        }""",
        w=weights(16, 16),
        heads=[2, 12, 4, 4],
        merged=[2, 12, 16],
        causal=np.triu(np.full((12, 12), -np.inf, np.float32), 1),
    )
    # Static. Its batch can be freed; its image size cannot, because of the last layer.
    save(
        "classifier",
        """(float[1,3,16,16] image) => (float[1,10] logits) {
            [conv] c = Conv<strides=[2,2], pads=[1,1,1,1]>(image, kernel)
            [flatten] f = Reshape(c, flat)
            [dense] logits = Gemm(f, w)
        }""",
        kernel=weights(4, 3, 3, 3),
        flat=[1, 256],
        w=weights(256, 10),
    )
    # A [1,3,1,1] buffer that was folded to [3].
    save(
        "bias",
        """(float[batch,3,height,width] image) => (float[batch,3,height,width] y) {
            [normalise] y = Sub(image, mean)
        }""",
        mean=weights(3),
    )
    # The kernel of 4 may be meant as such, or be an adaptive pool to 3 cells.
    for name, seq in (("pyramid", 12), ("pyramid18", 18), ("pyramid30", 30)):
        save(
            name,
            f"""(float[1,2,{seq}] x) => (float[1,2,{seq}] y) {{
                [pool] p = AveragePool<kernel_shape=[{seq // 3}], strides=[{seq // 3}]>(x)
                [resize] u = Resize(p, "", "", sizes)
                y = Add(u, x)
            }}""",
            sizes=[1, 2, seq],
        )
    # Converted to float16, but for one Cast. It does not load.
    save(
        "half",
        """(float16[batch,4] x, bool[batch,4] keep) => (float16[batch,4] y) {
            mask = Cast<to=1>(keep)
            [apply_mask] y = Mul(x, mask)
        }""",
    )
    # How many scores are kept depends on the data.
    save(
        "detector",
        """(float[1,20] scores) => (float[kept] best) {
            row = Squeeze(scores)
            above = Greater(row, threshold)
            [select] best = Compress(row, above)
        }""",
        threshold=np.float32(0.5),
    )
    # An If chooses by the sample rate, which is an input.
    save(
        "voice",
        """(float[batch,8] audio, int64 rate) => (float[batch,1] speech) {
            is_wide = Equal(rate, wide)
            [by_rate] speech = If(is_wide) <
                then_branch = a () => (float[batch,1] p) { p = MatMul(audio, w16) },
                else_branch = b () => (float[batch,1] q) { q = MatMul(audio, w8) }>
        }""",
        wide=16000,
        w16=weights(8, 1),
        w8=weights(8, 1),
    )


if __name__ == "__main__":
    main()
