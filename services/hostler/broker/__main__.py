from hostler.broker.service import serve
from hostler.runtime.process import main

main("broker", serve)
