"""The hybrid retriever: dense and lexical scores at each trie node, and a second look at the beam's leaves."""
