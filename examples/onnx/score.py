"""Scores items with the model.onnx that export.py wrote. It needs neither heterps nor torch."""

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
users = {
    "An even user": (7 * 10**18 + 42, []),
    "A stranger": (5, []),
    "A stranger who has clicked on odd items": (5, [1, 3]),
}
for name, (user, history) in users.items():
    inputs = {
        "user": [user] * 2,
        "item": [10, 11],
        "history": history * 2,
        "lengths": [len(history)] * 2,
    }
    feed = {argument: np.array(values, np.int64) for argument, values in inputs.items()}
    even, odd = session.run(["probability"], feed)[0]
    print(f"{name}: item 10 {even:.3f}, item 11 {odd:.3f}")
