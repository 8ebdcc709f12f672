from hostler.agent.joining import defaults
from hostler.agent.service import serve
from hostler.bus.connection import AGENT_USER
from hostler.runtime.process import main

main("agent", serve, AGENT_USER, defaults)
