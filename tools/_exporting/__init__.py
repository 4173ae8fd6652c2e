"""The work of `merge.py` and `export_onnx.py`.

In reading order: `merging`, `tuned`, `updates`, `weight_files`, `added_tokens`, `parity`, `streamed`, `onnx_export`,
`onnx_graph`, `atc_script`.
"""
