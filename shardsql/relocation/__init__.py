"""The copy engine: bulk copy, change capture, replay and fences. It needs no Session."""
