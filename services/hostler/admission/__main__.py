from hostler.admission.service import serve
from hostler.runtime.process import main

main("admission", serve)
