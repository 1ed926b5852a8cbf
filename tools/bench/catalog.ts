// The benchmark's images and links.

export interface ImageRecipe {
  /** Debian packages, one layer for each string, on top of Debian 12 `minbase`. */
  layers: string[];
  /** One more layer that holds a single incompressible file. */
  weights?: { path: string; bytes: number };
  /** Shares no layer but the base with other images, as if it had been built on another day. */
  rebuilt?: true;
  command: string[];
  /** Touches much that `command` does not, to show what straying from a recording costs. */
  otherCommand?: string[];
}

const PYTHON_COMMAND = ["python3", "-c", "import pandas, scipy.linalg"];

export const IMAGES: Record<string, ImageRecipe> = {
  node: {
    layers: [
      "ca-certificates curl gnupg",
      "git openssh-client mercurial",
      "gcc g++ make libc6-dev libssl-dev imagemagick libmagickcore-dev",
      "nodejs",
    ],
    command: ["node", "-v"],
    otherCommand: ["hg", "--version"],
  },
  python: {
    layers: ["ca-certificates netbase", "python3", "python3-numpy python3-scipy python3-pandas"],
    command: PYTHON_COMMAND,
    otherCommand: ["apt-get", "--version"],
  },
  jdk: {
    layers: ["ca-certificates", "openjdk-17-jdk-headless"],
    command: ["javac", "-version"],
    otherCommand: ["apt-get", "--version"],
  },
  ruby: {
    layers: ["ca-certificates netbase", "ruby ruby-dev gcc make libc6-dev", "ruby-activerecord ruby-nokogiri"],
    command: ["ruby", "-e", "%w[active_record nokogiri net/http yaml].each { require _1 }"],
  },
  php: {
    layers: ["ca-certificates curl", "php-cli php-curl php-gd php-intl php-mbstring php-xml", "composer git unzip"],
    command: ["composer", "--no-interaction", "--version"],
  },
  "python-next": {
    layers: [
      "ca-certificates netbase libssl3/bookworm-security",
      "python3",
      "python3-numpy python3-scipy python3-pandas",
    ],
    rebuilt: true,
    command: PYTHON_COMMAND,
  },
  model: {
    layers: ["vmtouch"],
    weights: { path: "model.bin", bytes: 1e9 },
    command: ["vmtouch", "-qt", "-m", "2G", "/model.bin"],
  },
};

/** The images that Lazuli was tuned on. `ruby` and `php` are there to confirm the results. */
export const MAIN_IMAGES = ["node", "python", "jdk"];

export const PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

export const LINKS = {
  slow: { megabits: 24, roundTripMs: 20 },
  wan: { megabits: 100, roundTripMs: 30 },
  lan: { megabits: 1000, roundTripMs: 10 },
  /** For suites that do not measure the network. */
  loopback: { megabits: 100_000, roundTripMs: 0 },
};
export type LinkName = keyof typeof LINKS;
