from hostler.ranker.service import serve
from hostler.runtime.process import main

main("ranker", serve)
