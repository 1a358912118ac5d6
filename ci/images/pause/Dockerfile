FROM localhost/noetl-test/debian
ENTRYPOINT ["sleep", "infinity"]
