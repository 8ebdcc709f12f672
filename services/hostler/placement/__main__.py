from hostler.placement.service import serve
from hostler.runtime.process import main

main("placement", serve)
