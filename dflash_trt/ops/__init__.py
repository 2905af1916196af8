"""The operations that have kernels. Each is a folder, and `registry.py` lists their records.

A folder holds the torch function, which is the truth; `kernels.py`, in Triton; and `operation.py`, with the record
and its tuning problem. One that is a node of a graph also has `launches.py`, with the kernels' named ports,
and `graph.py`, with its forms in ONNX.
"""
