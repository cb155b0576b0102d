# One site in a container with a GPU. Never run by this project's tests: they have no Docker engine.
#   KIT=/path/to/kit IMAGES=/path/to/images docker compose up --build --detach
services:
  site:
    build:
      context: ..
      dockerfile_inline: |
        FROM python:3.12-slim
        COPY pyproject.toml README.md /src/
        COPY fl_sim /src/fl_sim
        COPY strategies /src/strategies
        COPY partitions /src/partitions
        RUN pip install --no-cache-dir "/src[dicom]"
    command: fl-sim site /kit --data /images --state /state/site
    environment:
      XDG_CACHE_HOME: /state/cache
      XDG_STATE_HOME: /state/machine
    volumes:
      - ${KIT:?the site's kit}:/kit:ro
      - ${IMAGES:?the site's images}:/images:ro
      - state:/state
    init: true
    restart: on-failure
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  state:
