"""Between text and tokens: prompts and their files, the tokenizer, streamed text and chat formats."""
