from hostler.gateway.service import serve
from hostler.runtime.process import main

main("gateway", serve)
