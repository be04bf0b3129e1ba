# Build from the repository's root: docker build -f docker/Dockerfile .
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/dstackd
RUN /opt/dstackd/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[nebius]"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/dstackd dstackd
COPY --from=build /opt/dstackd /opt/dstackd
ENV PATH=/opt/dstackd/bin:$PATH DSTACKD_DATA_DIR=/var/lib/dstackd
USER 10001:10001
# The API and the admin; the SSH endpoint.
EXPOSE 3000 3022
ENTRYPOINT ["dstackd"]
CMD ["web", "--host", "0.0.0.0"]
