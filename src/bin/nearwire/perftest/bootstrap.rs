//! Set-up over TCP: the client sends its address and its tests, and the server answers with its
//! address. Each writes one line and closes the connection; from then on the library notices a dead
//! peer.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail, ensure};
use nearwire::{Address, Config};

use super::{Args, agenda, params::Params};
use crate::{note, print};

/// Starts every line, and changes whenever the two sides' behaviour does.
const GREETING: &str = "nearwire-perftest-2 ";
/// Stands in place of the server's address, before the reason.
const REFUSAL: &str = "refused: ";
/// Stands between the flags of two tests.
const THEN: &str = " then ";
/// Room for the largest batch, with the longest lines.
const MAX_LINE: u64 = 16 << 20;

/// How long a client tries a closed port: scripts start both sides at once.
const RETRY_TIME: Duration = Duration::from_secs(3);
/// How long a server waits for a caller to speak.
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer, since the server may have silent callers to get through first.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits for one client. Other callers, such as port scanners, are dropped with a warning.
pub fn serve(
    &Args { port, ipv6, .. }: &Args,
    config: &Config,
    ours: &Address,
) -> Result<(Vec<Params>, Address)> {
    let offered = config.tcp_addresses()?;
    let any: IpAddr = match (ipv6, !offered.is_empty() && offered.iter().all(IpAddr::is_loopback)) {
        (false, false) => Ipv4Addr::UNSPECIFIED.into(),
        (false, true) => Ipv4Addr::LOCALHOST.into(),
        (true, false) => Ipv6Addr::UNSPECIFIED.into(),
        (true, true) => Ipv6Addr::LOCALHOST.into(),
    };
    let listener =
        TcpListener::bind((any, port)).with_context(|| format!("cannot listen on port {port}"))?;
    let chosen =
        if port == 0 { &format!(" on port {}", listener.local_addr()?.port()) } else { "" };
    print(format_args!("Waiting for connection{chosen}..."))?;
    loop {
        let (stream, caller) = listener.accept().context("cannot accept a connection")?;
        match answer(&stream, ours) {
            Ok(request) => {
                print(format_args!("Accepted connection from {caller}"))?;
                return Ok(request);
            }
            Err(error) => {
                _ = write_line(&stream, &format!("{REFUSAL}{error:#}"));
                note(format_args!("warning: dropped a connection from {caller}: {error:#}"));
            }
        }
    }
}

fn answer(stream: &TcpStream, ours: &Address) -> Result<(Vec<Params>, Address)> {
    let line = read_line(stream, SERVER_TIMEOUT)?;
    let (theirs, flags) = line.split_once(' ').context("it named no test")?;
    let request = (flags.split(THEN).map(agenda::params).collect::<Result<_>>()?, theirs.parse()?);
    write_line(stream, &ours.to_string())?;
    Ok(request)
}

/// Asks the server to run the tests with these `flags`, and returns its address.
pub fn request(host: &str, args: &Args, flags: &[&str], ours: &Address) -> Result<Address> {
    let exchange = || {
        let stream = connect(host, args)?;
        write_line(&stream, &format!("{ours} {}", flags.join(THEN)))?;
        let line = read_line(&stream, CLIENT_TIMEOUT)?;
        ensure!(!line.starts_with(REFUSAL), "{line}");
        Ok(line.parse()?)
    };
    exchange().with_context(|| format!("cannot start a test with {host} port {}", args.port))
}

fn connect(host: &str, &Args { port, ipv6, .. }: &Args) -> Result<TcpStream> {
    let addresses: Vec<SocketAddr> =
        (host, port).to_socket_addrs()?.filter(|address| address.is_ipv6() || !ipv6).collect();
    let deadline = Instant::now() + RETRY_TIME;
    loop {
        let mut failure = io::Error::other("it has no IPv6 address");
        let mut refused = false;
        for address in &addresses {
            match TcpStream::connect_timeout(address, CLIENT_TIMEOUT) {
                // With no listener, TCP connects a socket to itself if the kernel gives it the very port that it calls.
                Ok(stream) if stream.local_addr()? == *address => {
                    failure = ErrorKind::ConnectionRefused.into()
                }
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
            refused |= failure.kind() == ErrorKind::ConnectionRefused;
        }
        if !refused || Instant::now() >= deadline {
            return Err(failure.into());
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn write_line(mut stream: &TcpStream, text: &str) -> io::Result<()> {
    stream.write_all(format!("{GREETING}{text}\n").as_bytes())
}

fn read_line(stream: &TcpStream, timeout: Duration) -> Result<String> {
    stream.set_read_timeout(Some(timeout))?;
    let mut line = Vec::new();
    match BufReader::new(stream.take(MAX_LINE)).read_until(b'\n', &mut line) {
        Ok(0) => bail!("it hung up"),
        Ok(_) => {}
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it was silent for {timeout:?}")
        }
        Err(error) => return Err(error.into()),
    }
    let text =
        str::from_utf8(&line).ok().and_then(|line| line.strip_prefix(GREETING)?.strip_suffix('\n'));
    Ok(text.context("it is not this version of nearwire perftest")?.into())
}
