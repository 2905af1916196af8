"""The parts that targets and drafters are made of. B is slots, S rows, H the hidden size and d the head size."""
