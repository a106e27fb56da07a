"""The place of a fused run in autograd: its nodes, what they save, and their backward passes."""
