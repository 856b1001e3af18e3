from bulkhead.actors.tokenizer.actor import TOKENIZER

TOKENIZER.main()
