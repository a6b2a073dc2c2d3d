from agentloop import Client
from contenders import ours


class Contender(ours.Contender):
    def __init__(self, tools, steps=None):
        super().__init__(tools, steps, client=Client(batch_streams=False))
