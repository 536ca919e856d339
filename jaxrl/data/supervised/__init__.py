"""The data of supervised fine-tuning, from rows to tokens with a loss mask.

`rows.py` and `saved_responses.py` read rows into demonstrations, which `store.py` keeps on disk. When a step needs
some, `turns.py` finds the assistant's text in them and `examples.py` tokenises it.
"""
