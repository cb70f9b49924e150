# One image for Prefect's server and worker and Dask's scheduler and workers, so that their versions
# agree. PyTorch's wheels bring CUDA with them; a GPU worker needs only the host's driver.
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/spermflow/constraints.txt PYTHONUNBUFFERED=1
WORKDIR /opt/spermflow

# Without torch the image is much smaller, and has no GPU, no training and no papers' engines.
ARG EXTRAS="torch czi"

# The dependencies are large, and get a layer that a change of the code leaves alone.
COPY pyproject.toml constraints.txt ./
RUN python -c "import sys, tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*project['dependencies'], *(one for extra in sys.argv[1:] for one in project['optional-dependencies'][extra]), sep='\n')" $EXTRAS >requirements.txt \
    && pip install --requirement requirements.txt

COPY . .
RUN pip install --no-deps . \
    && useradd --create-home --uid 1000 spermflow \
    && install -d -o spermflow /home/spermflow/.cache /home/spermflow/.prefect

USER spermflow
WORKDIR /home/spermflow
